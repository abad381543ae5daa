/* A few threads for work that would hold up the event thread. Only the event thread calls these functions. */
#pragma once

#include <event2/event.h>
#include <sys/queue.h>

#include "base/error.h"

typedef struct Workers Workers;

/* The job, and whatever `run` touches, belongs to a worker from workers_add until `done` is called. */
typedef struct Job {
    void (*run)(void *context);  /* on a worker */
    void (*done)(void *context); /* afterwards, on the event thread; it may free the job or add it again */
    void *context;
    STAILQ_ENTRY(Job) link;
} Job;

Workers *workers_open(struct event_base *base, Error *error);
void workers_add(Workers *workers, Job *job); /* jobs start in the order they were added */
void workers_close(Workers *workers);         /* once every job is done */
