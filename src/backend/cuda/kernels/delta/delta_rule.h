/* The gated delta rule (Delta in model/program.h), from the projections' results to the gated, normed output.
 *
 * A block takes one value head of one sequence, and keeps the head's state in its registers while it goes
 * through the sequence's rows. Smaller heads are padded with zeros, and so are shorter convolutions. */
#pragma once

#include "backend/cuda/kernels/batch/slots.h"

C_BEGIN

enum { DELTA_DIM = 128, DELTA_TAPS = 4, DELTA_WARPS = 8, DELTA_CHUNK = 32 };
enum { DELTA_Q, DELTA_K, DELTA_V, DELTA_PARTS };

/* A value head has its own copy of the past q and k, so that no two blocks share any state. */
typedef struct __attribute__((aligned(16))) {
    float matrix[DELTA_DIM * DELTA_DIM]; /* the transpose of S, as mma accumulators: [warp][tile][lane][4] */
    Bf16 history[DELTA_TAPS - 1][DELTA_PARTS][DELTA_DIM]; /* the convolution's last inputs, oldest first */
} DeltaHeadState;

typedef struct {
    int key_heads, value_heads;
    int key_dim, value_dim; /* multiples of 8 */

    /* As in Delta. Channel decays need a key head for each value head, and a bound. */
    int channel_decays, sigmoid_gate;
    float decay_bound;
} DeltaShape;

/* With channel decays, half a chunk at this bound must stay within the range of a float; see chunk.cuh. */
enum { DELTA_LEAST_BOUND = -5 };

SHAPE_FUNCTION int delta_shape_channels(DeltaShape shape) {
    return 2 * shape.key_heads * shape.key_dim + shape.value_heads * shape.value_dim;
}

/* A row of logits has those of the decays, and then of each value head's beta. */
SHAPE_FUNCTION int delta_shape_decays(DeltaShape shape) {
    return shape.value_heads * (shape.channel_decays ? shape.key_dim : 1);
}

SHAPE_FUNCTION int delta_shape_logit_stride(DeltaShape shape) {
    return delta_shape_decays(shape) + ROUND_UP(shape.value_heads, shape.channel_decays ? 4 : 1);
}

/* A row of DeltaRule.activated. With channel decays, the keys come a second time. */
SHAPE_FUNCTION int delta_shape_activated(DeltaShape shape) {
    return delta_shape_channels(shape) + (shape.channel_decays ? shape.key_heads * shape.key_dim : 0);
}

/* A snapshot is a slot's bytes, laid end to end over some pages of the KV cache. */
typedef struct {
    uint8_t *slots; /* each is DeltaHeadState [layer][value head] */
    uint8_t *pages;
    uint32_t slot_bytes, page_bytes;
} DeltaStates;

typedef struct {
    const float *conv;       /* [DELTA_TAPS][channels] */
    const float *decay_rate; /* [value_heads] */
    const float *decay_bias; /* one for each decay */
} DeltaWeights;

/* The rows of one entry. */
typedef struct {
    int32_t slot; /* -1 for padding, whose results are zeros */
    int32_t row, rows;
    int32_t defers;            /* 1: it has drafts, so it keeps its inputs and leaves the state as it is */
    int32_t snapshot_position; /* as in StateCopy; 0 for none */
    const int32_t *snapshot_pages;
} DeltaRun;

/* Kernels take a run's rows in tiles of up to `size`, and end one where a snapshot is due. */
SHAPE_FUNCTION int delta_tile_end(int first, int size, int rows, int snapshot_rows) {
    int end = MIN(first + size, rows);
    return first < snapshot_rows ? MIN(end, snapshot_rows) : end;
}

/* Such a tile of up to DELTA_CHUNK rows, from its run's row `first` on. */
typedef struct {
    int32_t run, first, rows;
} DeltaChunk;

/* One head's row of its chunk's T, B and G; see chunk.cuh. */
typedef struct __attribute__((aligned(16))) {
    Bf16 inverse[DELTA_CHUNK];
    Bf16 attention[DELTA_CHUNK];
    float log2_decay_sum;
} DeltaChunkRow;

/* What deferring runs keep of each layer. They are a step's first rows. */
typedef struct {
    Bf16 *qkv;     /* [layer][rows][channels] */
    float *logits; /* [layer][rows][logit stride] */
    int rows;
} DeltaKept;

/* The grid is (value heads, runs, layers). Before its PDL wait a kernel reads the weights, the runs, chunks
 * and rows, and the state that earlier steps left. */
typedef struct {
    DeltaShape shape;
    DeltaStates states;
    DeltaKept kept;
    const DeltaWeights *weights; /* of every layer */
    int first_layer;
    const DeltaRun *runs;
    const BatchRow *rows;

    const Bf16 *qkv; /* [row]: all q, all k, all v, and from `gate_at` on the gate */
    int qkv_stride, gate_at;
    float *logits; /* [row]. A chunk replaces its first row's channel decays; see chunk.cuh */
    Norm out_norm;
    Bf16 *out; /* [row][value_heads][value_dim] */

    const int32_t *last_rows; /* only for the replay: each run's last accepted row */

    /* Only for chunks. The last two go from the first kernel to the second. */
    const DeltaChunk *chunks;
    Bf16 *activated;           /* [row]: q, k and v */
    DeltaChunkRow *chunk_rows; /* [row][value_heads] */
} DeltaRule;

enum {
    DELTA_STEP_SHARED_BYTES = 26 * 1024,
    DELTA_PREPARE_SHARED_BYTES = 44 * 1024,
    DELTA_SCAN_SHARED_BYTES = 97 * 1024
};

/* Token by token in FP32, so that the bits do not depend on how rows are cut into steps. */
void launch_delta_step(const Launch *launch, const DeltaRule *rule);

/* A chunk at a time on the tensor cores, for runs that neither pad nor defer. The state stays FP32, and the
 * mma's inputs are BF16. The first kernel's grid is (value heads, chunks). */
void launch_delta_prepare_chunks(const Launch *launch, const DeltaRule *rule);
void launch_delta_scan_chunks(const Launch *launch, const DeltaRule *rule);

/* Runs the accepted rows of deferring runs again, from what they kept, and updates the state. It has no
 * `qkv`, `logits` or `out`, and reads nothing before its PDL wait. */
void launch_delta_replay(const Launch *launch, const DeltaRule *rule);

/* Sets slots' states from their snapshots. The grid is (any number of blocks, copies). */
typedef struct {
    DeltaStates states;
    const StateCopy *copies;
    const int32_t *words;
} RestoreStates;

void launch_restore_states(const Launch *launch, const RestoreStates *restore);
C_END
