/* The flags of `serve` that say where it listens and who may ask. */
#pragma once

#include "cli/flags/flags.h"
#include "server/server.h"

/* The faults that show without opening a socket or a file. */
void network_check(const Flags *flags, Faults *faults);

/* Binds the socket and fills `access`, which lasts until network_close. On
 * failure nothing is left open. */
Listener *network_open(const Flags *flags, AccessOptions *access, Error *error);
void network_close(Listener *listener, AccessOptions *access);
