#include "server/workers.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/memory.h"

/* Enough that one huge request delays no other; few enough to leave the cores to a CPU back end. */
enum { WORKER_COUNT = 4 };

typedef STAILQ_HEAD(JobQueue, Job) JobQueue;

struct Workers {
    pthread_t threads[WORKER_COUNT];
    int thread_count;
    int finished_fd;
    struct event *finished_event;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t wake;
    JobQueue waiting, finished;
    bool closing;
};

static Job *pop(JobQueue *queue) {
    Job *job = STAILQ_FIRST(queue);
    if (job) STAILQ_REMOVE_HEAD(queue, link);
    return job;
}

static void *work(void *argument) {
    Workers *workers = argument;
    pthread_mutex_lock(&workers->lock);
    while (!workers->closing) {
        Job *job = pop(&workers->waiting);
        if (!job) {
            pthread_cond_wait(&workers->wake, &workers->lock);
            continue;
        }
        pthread_mutex_unlock(&workers->lock);
        job->run(job->context);
        pthread_mutex_lock(&workers->lock);
        STAILQ_INSERT_TAIL(&workers->finished, job, link);
        CHECK(eventfd_write(workers->finished_fd, 1) == 0);
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

static void on_finished(evutil_socket_t fd, short what, void *argument) {
    (void)what;
    Workers *workers = argument;
    eventfd_t count;
    (void)eventfd_read(fd, &count);
    JobQueue finished = STAILQ_HEAD_INITIALIZER(finished);
    pthread_mutex_lock(&workers->lock);
    STAILQ_CONCAT(&finished, &workers->finished);
    pthread_mutex_unlock(&workers->lock);
    for (Job *job; (job = pop(&finished));) job->done(job->context);
}

Workers *workers_open(struct event_base *base, Error *error) {
    int fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (fd < 0) {
        error_format(error, "cannot open an event descriptor: %s", strerror(errno));
        return NULL;
    }
    Workers *workers = xcalloc(1, sizeof *workers);
    workers->finished_fd = fd;
    workers->finished_event = event_new(base, fd, EV_READ | EV_PERSIST, on_finished, workers);
    CHECK(workers->finished_event && event_add(workers->finished_event, NULL) == 0);
    pthread_mutex_init(&workers->lock, NULL);
    pthread_cond_init(&workers->wake, NULL);
    STAILQ_INIT(&workers->waiting);
    STAILQ_INIT(&workers->finished);
    for (; workers->thread_count < WORKER_COUNT; workers->thread_count++) {
        int failure = pthread_create(&workers->threads[workers->thread_count], NULL, work, workers);
        if (failure) {
            error_format(error, "cannot start the server's threads: %s", strerror(failure));
            workers_close(workers);
            return NULL;
        }
    }
    return workers;
}

void workers_add(Workers *workers, Job *job) {
    pthread_mutex_lock(&workers->lock);
    STAILQ_INSERT_TAIL(&workers->waiting, job, link);
    pthread_mutex_unlock(&workers->lock);
    pthread_cond_signal(&workers->wake);
}

void workers_close(Workers *workers) {
    if (!workers) return;
    pthread_mutex_lock(&workers->lock);
    workers->closing = true;
    pthread_mutex_unlock(&workers->lock);
    pthread_cond_broadcast(&workers->wake);
    for (int i = 0; i < workers->thread_count; i++) pthread_join(workers->threads[i], NULL);
    pthread_cond_destroy(&workers->wake);
    pthread_mutex_destroy(&workers->lock);
    event_free(workers->finished_event);
    close(workers->finished_fd);
    free(workers);
}
