#include "server/http/listener.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/memory.h"

/* -1 leaves the cause in errno. */
static int listen_on(const struct addrinfo *address) {
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) return -1;
    /* Accepted sockets inherit TCP_NODELAY, without which tokens would wait for acknowledgements. */
    const int on = 1;
    if (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
        (address->ai_family == AF_UNIX || setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0) &&
        bind(fd, address->ai_addr, address->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0)
        return fd;
    int cause = errno;
    close(fd);
    errno = cause;
    return -1;
}

SocketName socket_name(int fd) {
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof address;
    SocketName name;
    bool known = getsockname(fd, (struct sockaddr *)&address, &size) == 0 && address.ss_family != AF_UNIX &&
                 getnameinfo((struct sockaddr *)&address, size, name.host, sizeof name.host, name.port,
                             sizeof name.port, NI_NUMERICHOST | NI_NUMERICSERV) == 0;
    return known ? name : (SocketName){"", ""};
}

bool is_loopback_host(const char *host) {
    static const char mapped[] = "::ffff:"; /* IPv4, as an IPv6 socket sees it */
    const char *last_label = strrchr(host, '.') ? strrchr(host, '.') + 1 : host;
    if (strncmp(host, mapped, strlen(mapped)) == 0) host += strlen(mapped);
    struct in_addr address;
    if (inet_pton(AF_INET, host, &address) == 1) return ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET;
    return strcasecmp(last_label, "localhost") == 0 || strcmp(host, "::1") == 0 || strcmp(host, "[::1]") == 0;
}

static void describe_port(Listener *listener) {
    SocketName name = socket_name(listener->fd);
    listener->url = xasprintf(strchr(name.host, ':') ? "%s://[%s]:%s" : "%s://%s:%s",
                              listener->tls ? "https" : "http", name.host, name.port);
    listener->is_local = is_loopback_host(name.host);
}

static bool open_port(Listener *listener, const ListenerOptions *options, Error *error) {
    char port[16];
    snprintf(port, sizeof port, "%d", options->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *addresses;
    int failure = getaddrinfo(options->host, port, &hints, &addresses);
    if (failure)
        return error_set(error,
                         "--host '%s' is not an address: %s; try 127.0.0.1, or 0.0.0.0 for all interfaces",
                         options->host, gai_strerror(failure));
    /* A name such as localhost may have an IPv6 address on a machine without IPv6. A busy port ends the
     * search: clients of that name would otherwise reach either of two servers. */
    int fd = -1, cause = 0;
    for (const struct addrinfo *at = addresses; at && fd < 0 && cause != EADDRINUSE; at = at->ai_next) {
        fd = listen_on(at);
        cause = errno;
    }
    freeaddrinfo(addresses);
    if (fd < 0)
        return error_set(error, "cannot listen on %s port %s: %s; choose another %s", options->host, port,
                         strerror(cause), cause == EADDRINUSE || cause == EACCES ? "--port" : "--host");
    listener->fd = fd;
    describe_port(listener);
    return true;
}

/* Whether a killed server left this socket behind: nobody listens on it. */
static bool is_stale(const struct sockaddr_un *address) {
    struct stat status;
    if (lstat(address->sun_path, &status) != 0 || !S_ISSOCK(status.st_mode)) return false;
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) return false;
    bool stale = connect(fd, (const struct sockaddr *)address, sizeof *address) != 0 && errno == ECONNREFUSED;
    close(fd);
    return stale;
}

static bool open_path(Listener *listener, const char *path, Error *error) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (!*path || strlen(path) >= sizeof address.sun_path)
        return error_set(error, "--uds takes a path of 1 to %zu bytes, not %zu", sizeof address.sun_path - 1,
                         strlen(path));
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    if (is_stale(&address)) unlink(path);
    listener->fd = listen_on(&(struct addrinfo){
        .ai_family = AF_UNIX, .ai_addr = (struct sockaddr *)&address, .ai_addrlen = sizeof address});
    if (listener->fd < 0)
        return error_set(error, "cannot listen on %s: %s; choose another --uds", path, strerror(errno));
    listener->socket_path = xstrdup(path);
    listener->url = xasprintf("unix:%s", path);
    listener->is_local = true;
    return true;
}

Listener *listener_open(const ListenerOptions *options, Error *error) {
    Listener *listener = xmalloc(sizeof *listener);
    *listener = (Listener){.fd = -1};
    if (options->tls.certificate) listener->tls = tls_open(&options->tls, error);
    if ((listener->tls || !options->tls.certificate) &&
        (options->socket_path ? open_path(listener, options->socket_path, error)
                              : open_port(listener, options, error)))
        return listener;
    listener_close(listener);
    return NULL;
}

void listener_close(Listener *listener) {
    if (!listener) return;
    if (listener->fd >= 0) close(listener->fd);
    if (listener->socket_path) unlink(listener->socket_path);
    SSL_CTX_free(listener->tls);
    free(listener->socket_path);
    free(listener->url);
    free(listener);
}
