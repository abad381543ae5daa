#include "ranks/address.h"

#include <ifaddrs.h>
#include <stdio.h>
#include <string.h>

static Address spell(const struct sockaddr *address) {
    Address words;
    socklen_t size =
        address->sa_family == AF_INET6 ? sizeof(struct sockaddr_in6) : sizeof(struct sockaddr_in);
    bool known = getnameinfo(address, size, words.text, sizeof words.text, NULL, 0, NI_NUMERICHOST) == 0;
    return known ? words : (Address){"an unknown address"};
}

Address address_of_socket(int fd) {
    struct sockaddr_storage address = {0};
    getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    return spell((struct sockaddr *)&address);
}

Address address_of_peer(int fd) {
    struct sockaddr_storage address = {0};
    getpeername(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    return spell((struct sockaddr *)&address);
}

Address interface_of(Address address) {
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0) return address;
    Address name = address;
    for (const struct ifaddrs *at = all; at; at = at->ifa_next)
        if (at->ifa_addr && strcmp(spell(at->ifa_addr).text, address.text) == 0)
            snprintf(name.text, sizeof name.text, "%s", at->ifa_name);
    freeifaddrs(all);
    return name;
}

struct addrinfo *address_resolve(const char *host, int port, Error *error) {
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *addresses;
    int failure = getaddrinfo(host, service, &hints, &addresses);
    if (failure) error_format(error, "%s", gai_strerror(failure));
    return failure ? NULL : addresses;
}
