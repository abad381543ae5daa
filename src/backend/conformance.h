/* Puts a back end through fixed steps that between them reach its paths for long prompts, short ones, and few
 * or many streams. The tokens never depend on its results, so two back ends can be compared step by step. */
#pragma once

#include "backend/backend.h"
#include "model/one_layer.h"

/* `steps` times over, each of `streams` sequences runs `rows` more rows, from `position` on. */
typedef struct {
    const char *name;
    int first_slot, streams, position, rows, steps;
} Workload;

/* The last one is there for FP8 inputs, and runs only with them. */
enum { WORKLOADS = 6, FP8_WORKLOAD = WORKLOADS - 1, CONFORMANCE_WINDOW = 100 };
extern const Workload WORKLOAD[WORKLOADS];

typedef enum { STAGE_EMBEDDING, STAGE_ATTENTION, STAGE_MLP, STAGE_HEAD, STAGES } Stage;

typedef struct {
    float *values; /* [rows][width] */
    int rows, width;
} Results;

/* What each operation added to each row, and for the head the logprobs of each sampled token, less their
 * mean. */
typedef struct {
    Results results[WORKLOADS][STAGES];
} Recording;

/* As in Limits. */
typedef struct {
    CacheType cache_type;
    Fp8Scope fp8;
} Precision;

static inline int workload_count(Precision precision) {
    return precision.fp8.codes ? WORKLOADS : FP8_WORKLOAD;
}

/* Both load `one_layer` into a fresh back end, which is then only fit for closing. */
bool conformance_record(Backend *backend, const Program *one_layer, Precision precision, Recording *recording,
                        Error *error);
bool conformance_time(Backend *backend, const Program *one_layer, Precision precision,
                      double step_seconds[WORKLOADS], Error *error);

/* The root mean square, over the rows, of a row's error divided by its size, or by the usual size if its
 * terms happen to cancel. Infinite for a NaN. */
double recording_error(const Recording *found, const Recording *expected, int workload, Stage stage);
void recording_free(Recording *recording); /* after a failure too */
