/* The vector kernels are written once, on registers of LANES floats. The file of an instruction set defines
 * LANES and REGISTERS, includes this, defines the functions declared here, and then includes table.h. Only
 * that file is compiled for the set, so the binary runs on any processor. */
#pragma once

#include "backend/cpu/kernels.h"
#include "base/memory.h"

/* For functions whose constant arguments must fold away, so that their arrays live in registers. */
#define SPECIALIZED static inline __attribute__((always_inline))

typedef float Reals __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(4 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(16)));

enum {
    SLICES = PANEL_ROWS / LANES, /* registers in a line of a panel */
    BLOCK_PARTS = BLOCK_COLS / LANES,
    QUADS = BLOCK_COLS / 4,
    HOLDS_CODES = REGISTERS > 16, /* there is room to unpack a block once for any number of inputs */
    FEW_ROWS = 4,                 /* the inputs that are taken at a time otherwise */
};

typedef Reals Column[SLICES]; /* a float for each row of a panel */

/* A block of activations in 8 bits. For 4-bit codes, the four even columns of every eight come first, as they
 * do among the halves of a word of codes. FP4 has a scale for every 16 columns, so its blocks are half full.
 */
typedef struct {
    int32_t quads[QUADS];
    float scale, sum; /* x = scale * value; the sum is of the values */
} Block;

/* The same block of several inputs. */
typedef struct {
    const uint8_t *first;
    size_t stride;
    int rows;
} Blocks;

/* A block of a panel of integer codes. */
typedef struct {
    const uint8_t *lines;
    Column zeros, scales;
} Codes;

static inline Reals splat(float x);
static inline Reals fused(Reals a, Reals b, Reals c); /* a * b + c, rounded once */
static inline Reals larger(Reals x, Reals most);      /* `most` where x is NaN */
static inline Reals nearest(Reals x);                 /* whole number */
static inline float sum_lanes(Reals x);
static inline float largest_lane(Reals x);

static inline Reals load_f16(const uint16_t *halves);
static inline Reals load_bf16(const uint16_t *halves);
static inline Reals load_bytes(const uint8_t *bytes);
static inline void store_f16(uint16_t *halves, Reals x);
static inline Halves load_signed_bytes(const uint8_t *bytes);
static inline void widen_f16(Halves halves, Reals out[2]);
static inline Words look_up(Bytes table, Words nibbles); /* for each byte */
static inline void narrow(const Ints values[BLOCK_PARTS], Bytes out[2]);

/* out[r] += the weights times block r. Unless HOLDS_CODES, the rows are a constant up to FEW_ROWS. */
SPECIALIZED void add_block(CodeType code, const Codes *codes, Blocks blocks, float out[][PANEL_ROWS]);

static inline Reals load(const float *x) {
    Reals lanes;
    memcpy(&lanes, x, sizeof lanes);
    return lanes;
}

static inline void save(float *x, Reals lanes) { memcpy(x, &lanes, sizeof lanes); }

/* Fewer than LANES values, and `filler` after them. */
static inline Reals load_some(const float *x, int count, float filler) {
    Reals lanes = splat(filler);
    memcpy(&lanes, x, count * sizeof *x);
    return lanes;
}

static inline Reals choose(Ints mask, Reals yes, Reals no) {
    return (Reals)((mask & (Ints)yes) | (~mask & (Ints)no));
}

static inline Reals magnitude(Reals x) { return (Reals)((Ints)x & INT32_MAX); }

/* A word for each of LANES rows. */
static inline Words load_words(const uint8_t *lines, int line, int slice) {
    Words words;
    memcpy(&words, lines + line * LINE_BYTES + slice * sizeof words, sizeof words);
    return words;
}

static inline Words low_nibbles(Words words) { return words & 0x0F0F0F0F; }
static inline Words high_nibbles(Words words) { return low_nibbles(words >> 4); }

SPECIALIZED int block_quads(CodeType code) { return code == CODE_FP4 ? QUADS / 2 : QUADS; }

/* Twice an FP4 value is a whole number. Adding this zero point makes an unsigned integer code of it. */
enum { FP4_ZERO = 12 };

/* Quad j of a block of 4-bit codes, with an integer code in each byte. */
SPECIALIZED Words load_nibbles(CodeType code, const uint8_t *lines, int j, int slice) {
    const Bytes doubled = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    Words words = load_words(lines, j / 2, slice);
    Words nibbles = j % 2 ? high_nibbles(words) : low_nibbles(words);
    return code == CODE_FP4 ? look_up(doubled + FP4_ZERO, nibbles) : nibbles;
}

static inline const Block *block_at(Blocks blocks, int row) {
    return (const Block *)(blocks.first + row * blocks.stride);
}

/* Adds to `out` what the sums of codes times a block stand for. */
static inline void add_scaled(Ints sums, Reals zeros, Reals scales, const Block *block, float *out) {
    Reals dot = fused(-zeros, splat(block->sum), __builtin_convertvector(sums, Reals));
    save(out, fused(dot, scales * block->scale, load(out)));
}

/* `at` is as panel_group gives it. */
static inline Reals load_scales(const uint8_t *scales, ScaleType type, size_t at) {
    if (type == SCALE_F32) return load((const float *)scales + at);
    const uint16_t *halves = (const uint16_t *)scales + at;
    return type == SCALE_F16 ? load_f16(halves) : load_bf16(halves);
}

/* Panels follow each other in memory, so this also runs on into the next one. The distance is about what a
 * core reads while memory answers once. */
SPECIALIZED void prefetch_lines(const uint8_t *lines, int count) {
    enum { AHEAD_BYTES = 4096 };
    for (int i = 0; i < count; i++) __builtin_prefetch(lines + AHEAD_BYTES + i * LINE_BYTES);
}

/* The same for scales or zero points of `bytes` each. `at` is as panel_group gives it. */
SPECIALIZED void prefetch_groups(const uint8_t *all, size_t at, size_t bytes) {
    enum { AHEAD_GROUPS = 24 };
    __builtin_prefetch(all + (at + AHEAD_GROUPS * PANEL_ROWS) * bytes);
}
