#include "backend/tiers/gate.h"

#include "base/clock.h"

void gate_init(Gate *gate) {
    gate->shut_until = 0;
    pthread_mutex_init(&gate->lock, NULL);
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&gate->opened, &attributes);
    pthread_condattr_destroy(&attributes);
}

void gate_destroy(Gate *gate) {
    pthread_cond_destroy(&gate->opened);
    pthread_mutex_destroy(&gate->lock);
}

void gate_shut(Gate *gate, double seconds) {
    pthread_mutex_lock(&gate->lock);
    gate->shut_until = clock_seconds() + seconds;
    pthread_mutex_unlock(&gate->lock);
}

void gate_open(Gate *gate) {
    gate_shut(gate, 0);
    pthread_cond_broadcast(&gate->opened);
}

void gate_pass(Gate *gate) {
    pthread_mutex_lock(&gate->lock);
    while (clock_seconds() < gate->shut_until) {
        time_t seconds = (time_t)gate->shut_until;
        struct timespec until = {seconds, (long)(1e9 * (gate->shut_until - (double)seconds))};
        pthread_cond_timedwait(&gate->opened, &gate->lock, &until);
    }
    pthread_mutex_unlock(&gate->lock);
}
