/* Holds back work that can wait while the engine's thread launches a step. The launches need the driver's
 * lock and the address space's, as copying, pinning and page faults do, and a short step is bound by its
 * launches. Between init and destroy, any thread. */
#pragma once

#include <pthread.h>

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t opened;
    double shut_until;
} Gate;

void gate_init(Gate *gate); /* it starts open */
void gate_destroy(Gate *gate);

/* It opens by itself after `seconds`. */
void gate_shut(Gate *gate, double seconds);
void gate_open(Gate *gate);

/* Blocks while it is shut. What follows should be short, since the gate may shut again at once. */
void gate_pass(Gate *gate);
