/* An estimate of the time that a decoding step takes, from the program's sizes and the device's nominal
 * speed. It reads no clock, so whatever is decided by it is decided alike in every run. Any thread. */
#pragma once

#include "model/program.h"

typedef struct {
    double bytes_per_second, multiply_adds_per_second;
    double fp32_multiply_adds_per_second; /* without tensor cores */
    double op_seconds;                    /* the latency of an operation on one row */
    double link_bytes_per_second;         /* between ranks */
    int cache_value_bytes;
} DeviceSpeed;

/* Seconds to read some data once, and to multiply it with one row. The two overlap. */
typedef struct {
    double reading, row;
} ReadTime;

/* Of the routed experts in host memory. Zeroed, there are none. */
typedef struct {
    double seconds;    /* to copy all of them to the device */
    double held_share; /* that the device's pool has room for */
} FetchTime;

/* Of the model's operations, or of the draft operations. */
typedef struct {
    double latency;
    double link_row; /* seconds that the ranks' sums take for each row */
    ReadTime dense;
    ReadTime experts;    /* reading is of all routed ones */
    double expert_share; /* of those, that one row chooses */
    FetchTime fetch;
    ReadTime record; /* what one layer keeps of one position */
    int layers[MAX_CACHE_GROUPS], windows[MAX_CACHE_GROUPS];
    ReadTime state; /* all recurrent state of one sequence */

    /* Unless it is 0, attention is sparse: the window is its budget, each row reads its own records, and
     * scoring a position takes as long as so many of them. */
    double index_records;
} PassTime;

typedef struct {
    PassTime model, mtp;
    ReadTime mtp_head;  /* the part of mtp.dense that Step.head_cut shortens; zeros if it may not */
    bool skips_missing; /* the row of a NO_DRAFT costs nothing */

    /* A step with drafts has a graph if it has at most so many entries, all of one depth up to graph_depth.
     * Any other takes `ungraphed_extra` seconds more, and at least `ungraphed_least`, to launch its kernels.
     */
    int graph_entries, graph_depth;
    double ungraphed_extra, ungraphed_least;
} StepTime;

/* Fills in the two passes, and zeros the rest. */
StepTime step_time_of(const Program *program, const DeviceSpeed *speed);

/* All but attention and recurrent state, for the rows of a whole step. */
double pass_matrix_seconds(const PassTime *pass, double rows);

/* The share of one row's experts that is taken to miss the pool. */
double fetch_miss_rate(const FetchTime *fetch);

/* To stream all experts that are not in the pool, as a long chunk of a prompt must. */
double fetch_stream_seconds(const FetchTime *fetch);

/* The prompt rows whose arithmetic lasts as long. A chunk with fewer takes little less time. */
double pass_rows_per_stream(const PassTime *pass);

/* The records that a sequence's attention reads. */
double pass_records(const PassTime *pass, int context);

/* The attention and recurrent state of a sequence with so many records and rows. */
double pass_sequence_seconds(const PassTime *pass, double records, double rows);

/* A whole pass of one row for each entry, which read so many records between them. */
double pass_seconds(const PassTime *pass, int entries, double records);

/* What a cut of the head saves each pass of the draft operations. */
double step_cut_seconds(const StepTime *time, int entries, int cut);

/* The time of a step whose kernels take `seconds`. It has `drafts` in all, and none is deeper than `depth`.
 */
double step_launched_seconds(const StepTime *time, double seconds, int entries, int drafts, int depth);
