#include "backend/cuda/nccl_log.h"

#include <stdio.h>
#include <string.h>

#include "base/buffer.h"
#include "base/memory.h"

/* `devices` comes before the first one's name, which ends at a colon. */
static const struct {
    const char *sign, *name, *devices;
} TRANSPORTS[] = {
    {" via P2P", "peer access", NULL},
    {" via SHM", "host memory", NULL},
    {" via NET/IB", "RDMA", "NET/IB : Using [0]"},
    {" via NET/Socket", "sockets", "NET/Socket : Using [0]"},
};

Link nccl_link_of(int version, const char *log) {
    Buffer text = {0};
    buffer_printf(&text, "NCCL %d.%d", version / 10000, version / 100 % 100);
    int found = 0;
    for (size_t i = 0; i < COUNT_OF(TRANSPORTS); i++) {
        if (!strstr(log, TRANSPORTS[i].sign)) continue;
        buffer_printf(&text, " %s %s", found++ ? "and" : "over", TRANSPORTS[i].name);
        const char *device = TRANSPORTS[i].devices ? strstr(log, TRANSPORTS[i].devices) : NULL;
        if (!device) continue;
        device += strlen(TRANSPORTS[i].devices);
        buffer_printf(&text, " on %.*s", (int)strcspn(device, ":\n"), device);
    }
    if (!found) buffer_puts(&text, ", which names its transport at NCCL_DEBUG=INFO");
    Link link = {.forgoes_rdma = strstr(log, " via NET/Socket") != NULL};
    snprintf(link.transport, sizeof link.transport, "%s", buffer_text(&text));
    buffer_free(&text);
    return link;
}
