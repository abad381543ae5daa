/* The addresses of sockets, in words. */
#pragma once

#include <netdb.h>

#include "base/error.h"

typedef struct {
    char text[64]; /* numeric */
} Address;

Address address_of_socket(int fd);
Address address_of_peer(int fd);

/* The interface that has one of this machine's addresses; or the address again, if none is found. */
Address interface_of(Address address);

/* For TCP. Release the list with freeaddrinfo. */
struct addrinfo *address_resolve(const char *host, int port, Error *error);
