/* The link's description, from lines in the form of NCCL's log. Needs no GPU. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "backend/cuda/nccl_log.h"

#define SOCKETS "a:7:7 [0] NCCL INFO NET/Socket : Using [0]eth0:192.0.2.1<0>\n"
#define CHANNEL(way) "a:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via " way "\n"

static void check(const char *log, const char *transport, bool forgoes_rdma) {
    Link link = nccl_link_of(22809, log);
    assert_string_equal(link.transport, transport);
    assert_int_equal(link.forgoes_rdma, forgoes_rdma);
}

static void names_what_the_channels_use(void **state) {
    (void)state;
    check(SOCKETS CHANNEL("P2P/CUMEM"), "NCCL 2.28 over peer access", false);
    check(SOCKETS CHANNEL("NET/Socket/0") CHANNEL("SHM/direct/direct"),
          "NCCL 2.28 over host memory and sockets on eth0", true);
    check("a:7:7 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/RoCE [RO]\n" CHANNEL("NET/IB/0/GDRDMA"),
          "NCCL 2.28 over RDMA on mlx5_0", false);
    check("", "NCCL 2.28, which names its transport at NCCL_DEBUG=INFO", false);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(names_what_the_channels_use)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
