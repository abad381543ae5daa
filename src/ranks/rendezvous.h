/* The port at which the ranks of other machines join rank 0. It is open only until all have. */
#pragma once

#include "ranks/address.h"
#include "ranks/handshake.h"
#include "ranks/team.h"

typedef struct {
    Place place;
    const char *host; /* rank 0's */
    int port;
    Keys keys;
    double seconds; /* to wait for the other side */
} Rendezvous;

/* Both add what joins to the team, and give the address by which the others know this machine. */

/* For rank 0. A caller that is refused, or that sends anything else or nothing, does not disturb it. */
bool rendezvous_accept(const Rendezvous *rendezvous, Team *team, Address *own, Error *error);

/* For a rank on another machine. It tries until rank 0 answers. */
bool rendezvous_connect(const Rendezvous *rendezvous, Team *team, Address *own, Error *error);
