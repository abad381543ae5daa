#include "server/listener.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"

/* -1 leaves the cause in errno. */
static int listen_on(const struct addrinfo *address) {
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) return -1;
    /* Accepted sockets inherit TCP_NODELAY, without which tokens would wait for acknowledgements. */
    const int on = 1;
    if (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0 &&
        bind(fd, address->ai_addr, address->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0)
        return fd;
    int cause = errno;
    close(fd);
    errno = cause;
    return -1;
}

static char *url_of(int fd) {
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof address;
    char host[NI_MAXHOST], port[NI_MAXSERV];
    CHECK(getsockname(fd, (struct sockaddr *)&address, &size) == 0);
    CHECK(getnameinfo((struct sockaddr *)&address, size, host, sizeof host, port, sizeof port,
                      NI_NUMERICHOST | NI_NUMERICSERV) == 0);
    return xasprintf(address.ss_family == AF_INET6 ? "http://[%s]:%s" : "http://%s:%s", host, port);
}

Listener *listener_open(const ListenerOptions *options, Error *error) {
    char port[16];
    snprintf(port, sizeof port, "%d", options->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *addresses;
    int failure = getaddrinfo(options->host, port, &hints, &addresses);
    if (failure) {
        error_format(error, "--host '%s' is not an address: %s; try 127.0.0.1, or 0.0.0.0 for all interfaces",
                     options->host, gai_strerror(failure));
        return NULL;
    }
    /* A name such as localhost may have an IPv6 address on a machine without IPv6. A busy port ends the
     * search: clients of that name would otherwise reach either of two servers. */
    int fd = -1, cause = 0;
    for (const struct addrinfo *at = addresses; at && fd < 0 && cause != EADDRINUSE; at = at->ai_next) {
        fd = listen_on(at);
        cause = errno;
    }
    freeaddrinfo(addresses);
    if (fd < 0) {
        error_format(error, "cannot listen on %s port %s: %s; choose another %s", options->host, port,
                     strerror(cause), cause == EADDRINUSE || cause == EACCES ? "--port" : "--host");
        return NULL;
    }
    Listener *listener = xmalloc(sizeof *listener);
    *listener = (Listener){.fd = fd, .url = url_of(fd)};
    return listener;
}

const char *listener_url(const Listener *listener) { return listener->url; }

void listener_close(Listener *listener) {
    if (!listener) return;
    close(listener->fd);
    free(listener->url);
    free(listener);
}
