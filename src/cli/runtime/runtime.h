/* What `serve` and `bench` start: a model on a device, behind an engine. In two steps, so that a caller can
 * fail on its own cheap checks before the weights load. The second may open the model again, without its MTP
 * layer. `inspect` and `check` open only the model. Main thread only. */
#pragma once

#include "base/buffer.h"
#include "cli/runtime/parallel.h"
#include "engine/engine.h"

typedef struct {
    const Flags *flags;
    bool dummy, no_download;
    Place place;
    Ranks *ranks;  /* once they have joined, if there are several */
    Device device; /* from runtime_load on, its back end stands for all ranks */
    Speculation speculation;
    json_t *rank_settings; /* with several ranks: what all must have alike, as it was before any drafts gave
                              way */
    char *folder, *mtp_folder;
    Model *model;
    size_t offloaded_bytes; /* as OffloadLimits.host_bytes */
    Plan plan;              /* from runtime_load on, like the engine */
    Engine *engine;
    EngineOptions engine_options;
    double bandwidth; /* bytes a second, if measured */

    double started_at, lap_at;
    Buffer laps;
} Runtime;

typedef struct {
    int needed_len; /* the longest sequence that will come, or 0 if unknown; the default of --max-model-len */
    int max_slots;  /* the default of --max-num-seqs; 0 takes the device's */
    int max_top;
    bool no_prefix_cache, by_priority;
    bool measure_bandwidth;
    bool drafts_only_if_given; /* by a flag */
    bool always_draft; /* at a fixed depth, lookup drafts even where nothing repeats, so that a step has its
                          full cost */
} LoadOptions;

/* Opens the device, finds or downloads the checkpoint and checks its tensors. Close it on failure too. */
bool runtime_open(Runtime *runtime, const Flags *flags, Error *error);

/* Only the checkpoint, as rank 0 would see it: no device, and no other ranks. Weights that are not on this
 * machine are not fetched, and dummies stand in. Close it on failure too. */
bool runtime_open_model(Runtime *runtime, const Flags *flags, Error *error);

/* After that, and with a device, makes and logs the plan that `serve` would. False if the model, or a
 * sequence of --max-model-len, would not fit; the plan then has what could be worked out, and zeros for the
 * rest. */
bool runtime_plan(Runtime *runtime, Error *error);

/* Gathers any other ranks, loads the weights, starts the engine and logs the memory plan. */
bool runtime_load(Runtime *runtime, const LoadOptions *options, Error *error);

/* `failure` is NULL after success. Otherwise, if ranks have joined, it ends them all and this process too. */
void runtime_close(Runtime *runtime, const Error *failure);

/* The whole life of a rank other than 0. */
bool runtime_follow(const Flags *flags, Error *error);

/* --dry-run: logs rank 0's memory plan, without reading weights.
 * False if the model, or a sequence of --max-model-len, would not fit. */
bool runtime_dry_run(const Flags *flags, Error *error);

/* While the engine is stopped, the caller may use the back end. */
void runtime_stop_engine(Runtime *runtime);
bool runtime_start_engine(Runtime *runtime, Error *error);

/* Books the time since the last lap under `name`; runtime_log_laps tells where start-up went. */
void runtime_lap(Runtime *runtime, const char *name);
void runtime_log_laps(const Runtime *runtime);

/* Cache bytes that attention reads with `context` tokens behind it. With 1, what a token takes to store. */
size_t runtime_cache_bytes(const Runtime *runtime, int context);
