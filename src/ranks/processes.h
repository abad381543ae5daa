/* A machine's first rank starts the others there, as this same program with the same command line. */
#pragma once

#include <sys/types.h>

#include "base/error.h"

/* The words of this process's command line, ended by NULL. Release all with one free(). */
char **process_words(void);

/* 0, unless another rank started this process. */
int process_local_rank(void);

/* `link` is a socket for the child, or -1. Returns its id, or -1. */
pid_t child_start(int local_rank, int link, Error *error);

/* A child's first act. It leaves signals to its parent, and returns the socket's place, if it was given one.
 */
int child_begin(void);

/* Until it has joined, a child would not notice its parent's end, so it is killed then. This lifts that. */
void child_joined(void);

/* Gives children `seconds` to end, kills the rest, and waits a while for them too. Ids up to 0 are skipped.
 */
void children_end(const pid_t *children, int count, double seconds);

/* Replaces this process with a fresh start of it, in the environment that it was started in and with
 * `variable` set to 1. Returns only on failure. */
void process_restart(const char *variable, Error *error);
