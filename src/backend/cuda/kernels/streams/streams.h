/* Several residual streams (StreamMixer in model/program.h), in two kernels before each operation.
 *
 * The operation adds its result to a row of x that starts as zeros. The first kernel takes that result into
 * the streams, and multiplies them by the next mixer's matrix. The second makes the next operation's input.
 */
#pragma once

#include "backend/cuda/kernels/rows/norm.h"
#include "backend/cuda/kernels/weights/layout.h"

C_BEGIN

enum { GPU_STREAMS = 4, STREAMS_MAX_HIDDEN = 8192, STREAMS_HIDDEN_UNIT = 16 };

/* A row of sums or logits has an entry for each row of the matrix. The last sum is that of the squares. */
enum { MIXER_ENTRIES = 32 };

enum { UPDATE_WARPS = 8, UPDATE_COLS = UPDATE_WARPS * STREAMS_HIDDEN_UNIT, UPDATE_MAX_ROWS = 64 };

typedef enum {
    STREAMS_START, /* each becomes x */
    STREAMS_MIX,   /* they are mixed by `logits`, and take in x */
    STREAMS_KEEP,  /* x is their mean already */
} StreamsChange;

/* The grid is (slices of UPDATE_COLS columns, groups of block_rows rows). Before its PDL wait it reads the
 * streams and the logits. */
typedef struct {
    float *streams; /* [count][stream_count][hidden] */
    int count, stream_count, hidden, block_rows;
    float *x; /* becomes zeros, or without a matrix the streams' mean */
    PendingAdd pending;

    StreamsChange change;
    const float *logits; /* [count][MIXER_ENTRIES] */
    int rounds;
    float eps;

    TiledMatrix matrix; /* BF16, or without tiles */
    float *sums;        /* [count][slices][MIXER_ENTRIES] */
} UpdateStreams;

void launch_update_streams(const Launch *launch, const UpdateStreams *update);

/* A block for each row, and a thread for 8 columns. */
typedef struct {
    const float *streams, *sums;
    int hidden;
    StreamMixer mixer; /* without its matrix */
    Norm norm;         /* RMS */
    float *logits;
    Bf16 *out;
} ReadStreams;

void launch_read_streams(const Launch *launch, const ReadStreams *read);
C_END
