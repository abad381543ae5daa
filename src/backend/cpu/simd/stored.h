/* Products with vectors stored in F16. They work in tiles of some rows by four registers, so that a
 * conversion serves several multiplications and three quarters of the registers hold sums. */
#pragma once

#include <math.h>

#include "backend/cpu/simd/vectors.h"

enum { TILE_PARTS = 4, TILE_ROWS = REGISTERS * 3 / 4 / TILE_PARTS };

#define LARGEST_F16 65504.0F

/* Values out of range saturate: an infinity would turn every later score into a NaN. */
static void store(const float *x, int count, void *out) {
    uint16_t *halves = out;
    int i = 0;
    for (; i + LANES <= count; i += LANES) {
        Reals values = load(x + i), limit = splat(LARGEST_F16);
        store_f16(halves + i, choose(values > limit, limit, choose(values < -limit, -limit, values)));
    }
    for (; i < count; i++)
        halves[i] = f16_from_float(fabsf(x[i]) > LARGEST_F16 ? copysignf(LARGEST_F16, x[i]) : x[i]);
}

static inline const uint16_t *vector_at(const Stored *vectors, int i) {
    return stored_vector(vectors, i, sizeof(uint16_t));
}

/* Rows from `first` on. The number of rows is a constant at each call. */
typedef void RowTile(int rows, Floats x, int first, const Stored *vectors, Floats out);

SPECIALIZED void for_row_tiles(RowTile *tile, Floats x, const Stored *vectors, Floats out) {
    int r = 0;
    for (; r + TILE_ROWS <= x.rows; r += TILE_ROWS) tile(TILE_ROWS, x, r, vectors, out);
    for (; TILE_ROWS > 4 && r + 4 <= x.rows; r += 4) tile(4, x, r, vectors, out);
    if (TILE_ROWS > 3 && x.rows - r == 3) tile(3, x, r, vectors, out);
    if (x.rows - r == 2) tile(2, x, r, vectors, out);
    if (x.rows - r == 1) tile(1, x, r, vectors, out);
}

/* A tile at the end repeats the last vector, and keeps only the results that are wanted. */
SPECIALIZED void dot_rows(int rows, Floats x, int first, const Stored *vectors, Floats out) {
    for (int i = 0; i < vectors->count; i += TILE_PARTS) {
        const uint16_t *at[TILE_PARTS];
        Reals sums[TILE_ROWS][TILE_PARTS];
        for (int p = 0; p < TILE_PARTS; p++) {
            at[p] = vector_at(vectors, MIN(i + p, vectors->count - 1));
            for (int r = 0; r < rows; r++) sums[r][p] = splat(0);
        }
        for (int d = 0; d + LANES <= vectors->width; d += LANES)
            for (int p = 0; p < TILE_PARTS; p++) {
                Reals vector = load_f16(at[p] + d);
                for (int r = 0; r < rows; r++)
                    sums[r][p] = fused(load(floats_row(x, first + r) + d), vector, sums[r][p]);
            }
#pragma GCC unroll 4
        for (int p = 0; p < TILE_PARTS; p++)
#pragma GCC unroll 6
            for (int r = 0; r < rows; r++)
                if (i + p < vectors->count) floats_row(out, first + r)[i + p] = sum_lanes(sums[r][p]);
    }
}

static void dots(Floats x, Stored vectors, Floats out) {
    for_row_tiles(dot_rows, x, &vectors, out);
    for (int d = vectors.width / LANES * LANES; d < vectors.width; d++)
        for (int r = 0; r < x.rows; r++)
            for (int i = 0; i < vectors.count; i++)
                floats_row(out, r)[i] += floats_row(x, r)[d] * f16_to_float(vector_at(&vectors, i)[d]);
}

/* sums[r][p] += factors[r * stride] * the register at at[p] + offset */
SPECIALIZED void add_outer(int rows, int parts, const float *factors, size_t stride,
                           const uint16_t *const at[], size_t offset, Reals sums[][TILE_PARTS]) {
    for (int p = 0; p < parts; p++) {
        Reals vector = load_f16(at[p] + offset);
        for (int r = 0; r < rows; r++) sums[r][p] = fused(splat(factors[r * stride]), vector, sums[r][p]);
    }
}

/* Walks the pages that are needed next, a line of each in turn. A page is too short for the hardware's own
 * prefetching, and memory serves several streams sooner than one. */
typedef struct {
    const void *const *pages;
    int count, page;
    size_t offset;
} Ahead;

static inline Ahead ahead_of(const Stored *vectors) {
    return (Ahead){.pages = vectors->ahead, .count = CEIL_DIV(vectors->count, PAGE_TOKENS)};
}

/* As much as `parts` registers load, into the second-level cache: the first is full of what is in use. */
SPECIALIZED void fetch_ahead(Ahead *ahead, int parts) {
    const int bytes = parts * LANES * (int)sizeof(uint16_t);
    for (int at = 0; at < bytes; at += LINE_BYTES)
        __builtin_prefetch((const uint8_t *)ahead->pages[ahead->page] + ahead->offset + at, 0, 2);
    if (++ahead->page < ahead->count) return;
    ahead->page = 0;
    ahead->offset += bytes;
}

/* `parts` registers of each row of results, from vector `i` on. */
SPECIALIZED void across_tile(int rows, int parts, Floats x, int first, const Stored *vectors, int i,
                             Ahead *ahead, Floats out) {
    const uint16_t *at[TILE_PARTS];
    Reals sums[TILE_ROWS][TILE_PARTS];
    for (int p = 0; p < parts; p++) {
        int index = i + p * LANES;
        at[p] = (const uint16_t *)vectors->pages[index / PAGE_TOKENS] + index % PAGE_TOKENS;
        for (int r = 0; r < rows; r++) sums[r][p] = splat(0);
    }
    for (size_t d = 0; d < (size_t)vectors->width; d++) {
        if (first == 0) fetch_ahead(ahead, parts);
        add_outer(rows, parts, floats_row(x, first) + d, x.stride, at, d * PAGE_TOKENS, sums);
    }
    for (int r = 0; r < rows; r++)
        for (int p = 0; p < parts; p++) save(floats_row(out, first + r) + i + p * LANES, sums[r][p]);
}

SPECIALIZED void across_rows(int rows, Floats x, int first, const Stored *vectors, Floats out) {
    Ahead ahead = ahead_of(vectors);
    int i = 0, end = ROUND_UP(vectors->count, PAGE_TOKENS);
    for (; i + TILE_PARTS * LANES <= end; i += TILE_PARTS * LANES)
        across_tile(rows, TILE_PARTS, x, first, vectors, i, &ahead, out);
    for (; i < end; i += LANES) across_tile(rows, 1, x, first, vectors, i, &ahead, out);
}

static void dots_across(Floats x, Stored vectors, Floats out) {
    for_row_tiles(across_rows, x, &vectors, out);
}

/* `parts` registers of each row of results, from value `d` on. */
SPECIALIZED void mix_tile(int rows, int parts, Floats weights, int first, const Stored *vectors, int d,
                          Ahead *ahead, Floats out) {
    Reals sums[TILE_ROWS][TILE_PARTS];
    for (int r = 0; r < rows; r++)
        for (int p = 0; p < parts; p++) sums[r][p] = load(floats_row(out, first + r) + d + p * LANES);
    for (int i = 0; i < vectors->count;) {
        const uint16_t *at[TILE_PARTS];
        for (int p = 0; p < parts; p++) at[p] = vector_at(vectors, i) + d + p * LANES;
        size_t offset = 0;
        for (int end = MIN(i + PAGE_TOKENS, vectors->count); i < end; i++, offset += vectors->stride) {
            if (first == 0) fetch_ahead(ahead, parts);
            add_outer(rows, parts, floats_row(weights, first) + i, weights.stride, at, offset, sums);
        }
    }
    for (int r = 0; r < rows; r++)
        for (int p = 0; p < parts; p++) save(floats_row(out, first + r) + d + p * LANES, sums[r][p]);
}

SPECIALIZED void mix_rows(int rows, Floats weights, int first, const Stored *vectors, Floats out) {
    Ahead ahead = ahead_of(vectors);
    int d = 0;
    for (; d + TILE_PARTS * LANES <= vectors->width; d += TILE_PARTS * LANES)
        mix_tile(rows, TILE_PARTS, weights, first, vectors, d, &ahead, out);
    for (; d + LANES <= vectors->width; d += LANES)
        mix_tile(rows, 1, weights, first, vectors, d, &ahead, out);
}

static void mix(Floats weights, Stored vectors, Floats out) {
    for_row_tiles(mix_rows, weights, &vectors, out);
    for (int d = vectors.width / LANES * LANES; d < vectors.width; d++)
        for (int r = 0; r < weights.rows; r++)
            for (int i = 0; i < vectors.count; i++)
                floats_row(out, r)[d] += floats_row(weights, r)[i] * f16_to_float(vector_at(&vectors, i)[d]);
}
