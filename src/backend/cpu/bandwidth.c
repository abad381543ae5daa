#include "backend/cpu/bandwidth.h"

#include <string.h>

#include "base/clock.h"
#include "base/machine.h"
#include "base/memory.h"
#include "base/region.h"

enum { PIECE_BYTES = 2 << 20, MOST_PIECES = 256, ROUNDS = 4, CACHE_LINE = 64, STREAMS = 4 };

/* Untouched pages would all be the one page of zeros. */
static void touch_piece(void *memory, int piece, int worker) {
    (void)worker;
    memset((uint8_t *)memory + (size_t)piece * PIECE_BYTES, 1, PIECE_BYTES);
}

/* One byte brings in its whole cache line, and several streams keep more lines on their way than one. */
static void read_piece(void *memory, int piece, int worker) {
    (void)worker;
    const volatile uint8_t *bytes = (uint8_t *)memory + (size_t)piece * PIECE_BYTES;
    for (int at = 0; at < PIECE_BYTES / STREAMS; at += CACHE_LINE)
        for (int stream = 0; stream < STREAMS; stream++) (void)bytes[stream * (PIECE_BYTES / STREAMS) + at];
}

double measure_bandwidth(Pool *pool) {
    int pieces = (int)MIN(machine_free_bytes("") / 4 / PIECE_BYTES, MOST_PIECES);
    Region buffer;
    Error ignored;
    if (!region_open(&buffer, (size_t)pieces * PIECE_BYTES, true, "a bandwidth test", &ignored)) return 0;
    pool_run(pool, pieces, touch_piece, buffer.data);
    double best = 0;
    for (int round = 0; round < ROUNDS; round++) {
        double start = clock_seconds();
        pool_run(pool, pieces, read_piece, buffer.data);
        double rate = (double)buffer.bytes / (clock_seconds() - start);
        best = MAX(best, rate);
    }
    region_close(&buffer);
    return best;
}
