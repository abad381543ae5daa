#include "backend/cuda/reduction_choice.h"

#include "backend/cuda/reduction_trial.h"
#include "base/clock.h"

enum { SIZES = 7 }; /* the powers of two up to MAX_FUSED_ROWS */
enum { TRIAL_PATIENCE_MS = 5000, LOAD_BYTES = 16 << 20, LOAD_COPIES = 64 };

/* How long sums are checked, at start-up and in a thorough survey, and how long each size is timed. */
static const double CHECK_SECONDS = 0.1, THOROUGH_CHECK_SECONDS = 3, TIMING_SECONDS = 0.004;

/* A way that takes so long for one reduction is not timed with more rows. */
static const double HOPELESS_SECONDS = 500e-6;

static const char *const HOME_NAMES[] = {[SLOTS_IN_PEERS] = "peer memory", [SLOTS_IN_HOST] = "host memory"};

/* The slowest rank's seconds for one reduction, by size. 0 where it was not timed. */
typedef struct {
    double seconds[SIZES];
} Timings;

static void insist(const ReductionChoice *choice, bool ok, const Error *error) {
    if (!ok) choice->peers->fail(choice->peers, error->message);
}

/* Copies in both directions keep the GPU's link busy. The caller ends it. */
typedef struct {
    void *host, *device;
} Load;

static Load start_load(const ReductionChoice *choice) {
    Load load = {0};
    Error error;
    insist(choice,
           cuda_check(cudaMallocHost(&load.host, LOAD_BYTES), &error) &&
               cuda_check(cudaMalloc(&load.device, LOAD_BYTES), &error),
           &error);
    cudaStream_t stream = choice->device->streams[SIDE_STREAM];
    for (int i = 0; i < LOAD_COPIES; i++) {
        cudaMemcpyAsync(load.host, load.device, LOAD_BYTES, cudaMemcpyDeviceToHost, stream);
        cudaMemcpyAsync(load.device, load.host, LOAD_BYTES, cudaMemcpyHostToDevice, stream);
    }
    return load;
}

static void end_load(const ReductionChoice *choice, Load load) {
    cudaStreamSynchronize(choice->device->streams[SIDE_STREAM]);
    cudaFreeHost(load.host);
    cudaFree(load.device);
}

/* `trial` is NULL on a rank that only keeps step. Gives the slowest rank's seconds for one reduction, or 0 if
 * any rank's sums are wrong. */
static double run_launches(const ReductionChoice *choice, const ReductionTrial *trial, int launches,
                           Error *trouble) {
    Peers *peers = choice->peers;
    TrialResult own = {.silent_rank = -1}, all[MAX_FUSED_RANKS];
    peers_agree(peers, true, trouble);
    if (trial) {
        trial_launch(trial, launches);
        insist(choice, trial_finish(trial, &own, trouble), trouble);
    }
    peers->exchange(peers, &own, sizeof own, all);
    double slowest = 0;
    for (int rank = 0; rank < peers->place.ranks; rank++) {
        slowest = MAX(slowest, all[rank].seconds);
        if (all[rank].silent_rank >= 0)
            return error_set(trouble, "rank %d waited in vain for another's terms", rank);
        if (all[rank].wrong) return error_set(trouble, "rank %d got %d wrong sums", rank, all[rank].wrong);
    }
    return slowest / launches / TRIAL_REDUCTIONS;
}

/* Runs for about `seconds`, and gives what run_launches does. */
static double run_trial(const ReductionChoice *choice, TrialOptions options, bool takes_part, double seconds,
                        Error *trouble) {
    ReductionTrial trial = {0};
    options.hidden = choice->survey->hidden;
    options.slots.patience_ms = TRIAL_PATIENCE_MS;
    options.slots.survives = true;
    if (takes_part)
        insist(choice, trial_open(&trial, choice->device, choice->nccl, options, trouble), trouble);
    double each = run_launches(choice, takes_part ? &trial : NULL, 1, trouble);
    int launches = each > 0 ? (int)(seconds / each / TRIAL_REDUCTIONS) : 0;
    if (launches > 1) {
        Load load = options.varied ? start_load(choice) : (Load){0};
        each = run_launches(choice, takes_part ? &trial : NULL, launches, trouble);
        end_load(choice, load);
    }
    trial_close(&trial);
    return each;
}

static int max_rows(const ReductionChoice *choice) { return fused_max_rows(choice->survey->hidden); }

static unsigned all_ranks(const ReductionChoice *choice) { return (1U << choice->peers->place.ranks) - 1; }

static bool time_sizes(const ReductionChoice *choice, const char *name, PeerSlots slots, Timings *timings,
                       Error *trouble) {
    Buffer *report = &choice->survey->report;
    *timings = (Timings){0};
    for (int size = 0; 1 << size <= max_rows(choice); size++) {
        TrialOptions options = {.slots = slots, .rows = 1 << size};
        timings->seconds[size] = run_trial(choice, options, true, TIMING_SECONDS, trouble);
        if (timings->seconds[size] == 0) return false;
        if (timings->seconds[size] > HOPELESS_SECONDS) break;
    }
    buffer_printf(report, "  %-28s", name);
    for (int size = 0; size < SIZES && timings->seconds[size] > 0; size++)
        buffer_printf(report, " %7.1f", 1e6 * timings->seconds[size]);
    buffer_putc(report, '\n');
    return true;
}

static void time_pairs(const ReductionChoice *choice, const SlotMemory *memory) {
    int ranks = choice->peers->place.ranks;
    Buffer *report = &choice->survey->report;
    for (int first = 0; first < ranks; first++)
        for (int second = first + 1; second < ranks; second++) {
            PeerSlots slots = slot_memory_start(memory, choice->device, 1U << first | 1U << second);
            Error trouble;
            double seconds[2] = {0};
            for (int i = 0; i < 2 && (!i || seconds[0] > 0); i++)
                seconds[i] =
                    run_trial(choice, (TrialOptions){.slots = slots, .rows = i ? max_rows(choice) : 1},
                              slots.ranks > 0, TIMING_SECONDS, &trouble);
            buffer_printf(report, "    ranks %d and %d alone: ", first, second);
            if (seconds[1] > 0)
                buffer_printf(report, "%.1f for one token, and %.1f for %d\n", 1e6 * seconds[0],
                              1e6 * seconds[1], max_rows(choice));
            else
                buffer_printf(report, "WRONG: %s\n", trouble.message);
        }
}

/* A load lasts for about one trial, so a thorough survey runs many. */
static bool sums_are_right(const ReductionChoice *choice, TrialOptions check, Error *trouble) {
    double end = clock_seconds() + (choice->survey->thorough ? THOROUGH_CHECK_SECONDS : 0);
    do {
        if (run_trial(choice, check, true, CHECK_SECONDS, trouble) == 0) return false;
    } while (peers_agree(choice->peers, clock_seconds() < end, &(Error){0}));
    return true;
}

/* Leaves the memory open if it works. */
static bool try_home(const ReductionChoice *choice, SlotHome home, SlotMemory *memory, Timings *timings,
                     Error *trouble) {
    LinkSurvey *survey = choice->survey;
    bool allowed = home != SLOTS_IN_PEERS || !choice->without_peer_access ||
                   error_set(trouble, "NCCL_P2P_DISABLE is set");
    if (!peers_agree(choice->peers, allowed, trouble) ||
        !slot_memory_open(memory, home, choice->peers, trouble)) {
        buffer_printf(&survey->report, "  %-28s not available: %s\n", HOME_NAMES[home], trouble->message);
        return false;
    }
    TrialOptions check = {.slots = slot_memory_start(memory, choice->device, all_ranks(choice)),
                          .rows = max_rows(choice),
                          .varied = true};
    bool right = sums_are_right(choice, check, trouble) &&
                 time_sizes(choice, HOME_NAMES[home], check.slots, timings, trouble);
    if (!right) buffer_printf(&survey->report, "  %-28s WRONG: %s\n", HOME_NAMES[home], trouble->message);
    if (survey->thorough && choice->peers->place.ranks > 2) time_pairs(choice, memory);
    if (!right) slot_memory_close(memory, true);
    return right;
}

/* The most rows up to which the fused way is faster at every size. */
static int rows_won(const Timings *fused, const Timings *nccl) {
    int size = 0;
    while (size < SIZES && fused->seconds[size] > 0 && fused->seconds[size] < nccl->seconds[size]) size++;
    return (1 << size) / 2;
}

static bool can_fuse(const ReductionChoice *choice, Error *why) {
    if (choice->wanted == SLOTS_NOWHERE) return error_set(why, "--disable-custom-all-reduce is given");
    if (choice->peers->place.ranks > MAX_FUSED_RANKS)
        return error_set(why, "there are more than %d ranks", MAX_FUSED_RANKS);
    if (choice->survey->hidden % PACK_VALUES)
        return error_set(why, "the hidden size is no multiple of %d", PACK_VALUES);
    return peers_share_machine(choice->peers) || error_set(why, "the ranks are on several machines");
}

bool choose_reductions(const ReductionChoice *choice, SlotMemory *memory, PeerSlots *slots, Error *error) {
    Buffer *report = &choice->survey->report;
    bool named = choice->wanted == SLOTS_IN_PEERS || choice->wanted == SLOTS_IN_HOST;
    *memory = (SlotMemory){0};
    *slots = (PeerSlots){0};
    if (!can_fuse(choice, error)) {
        buffer_printf(report, "All reductions go through NCCL, since %s\n", error->message);
        return !named || error_wrap(error, "--all-reduce-memory cannot be followed; leave it out");
    }
    buffer_printf(report, "%-30s", "Microseconds, by tokens");
    for (int rows = 1; rows <= max_rows(choice); rows *= 2) buffer_printf(report, " %7d", rows);
    buffer_putc(report, '\n');
    Timings nccl, best = {0};
    insist(choice, time_sizes(choice, "NCCL", (PeerSlots){0}, &nccl, error), error);

    for (SlotHome home = SLOTS_IN_PEERS; home <= SLOTS_IN_HOST; home++) {
        SlotMemory tried;
        Timings timings;
        if ((named && home != choice->wanted) || !try_home(choice, home, &tried, &timings, error)) continue;
        bool better = named || timings.seconds[0] < (memory->peers ? best : nccl).seconds[0];
        slot_memory_close(better ? memory : &tried, true);
        if (better) *memory = tried, best = timings;
    }
    if (!memory->peers) {
        buffer_puts(report, "All reductions go through NCCL\n");
        return !named || error_wrap(error, "--all-reduce-memory cannot be followed; leave it out");
    }
    *slots = slot_memory_start(memory, choice->device, all_ranks(choice));
    slots->max_rows = named ? max_rows(choice) : rows_won(&best, &nccl);
    /* A little less than rank 0 allows a step, since the kernel can tell better whom it waits for. */
    slots->patience_ms = (uint32_t)(900 * MIN(choice->peers->step_seconds, LONGEST_SPIN_SECONDS));
    buffer_printf(report, "Reductions of up to %d tokens go through %s, and larger ones through NCCL\n",
                  slots->max_rows, HOME_NAMES[memory->home]);
    return true;
}

/* The limit lies between what PCIe and NVLink deliver. Above it, reductions take less of a prompt's time than
 * the halves' smaller GEMMs would add. */
bool choose_halving(const ReductionChoice *choice, bool forced) {
    static const double FAST_BYTES_PER_SECOND = 80e9;
    enum { VALUES = 8 << 20 };
    double own = nccl_time_sum(choice->nccl, VALUES), all[MAX_RANKS], slowest = 0;
    choice->peers->exchange(choice->peers, &own, sizeof own, all);
    for (int rank = 0; rank < choice->peers->place.ranks; rank++) slowest = MAX(slowest, all[rank]);
    double speed = VALUES * sizeof(Bf16) / slowest;
    bool halves = forced || speed < FAST_BYTES_PER_SECOND;
    buffer_printf(&choice->survey->report, "NCCL reduces %.1f GB/s of a long prompt, so its steps run %s\n",
                  speed / 1e9, halves ? "in halves if the model allows" : "whole");
    return halves;
}
