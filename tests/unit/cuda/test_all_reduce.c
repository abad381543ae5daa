/* The fused all-reduce, between ranks that really run at the same time, as streams of one GPU. An argument
 * picks cases by name. Needs a GPU. */
#include <math.h>
#include <string.h>

#include "backend/cuda/reduction_trial.h"
#include "base/half.h"
#include "cuda/gpu.h"

/* All ranks' blocks must fit the GPU at once, so the rows are few. */
enum { HIDDEN = 5120, ROWS = 4, PATIENCE_MS = 20 * 1000, SHORT_PATIENCE_MS = 50 };

typedef struct {
    int count;
    CudaDevice devices[MAX_FUSED_RANKS];
    PeerSlots slots[MAX_FUSED_RANKS];
    void *host;
} Ranks;

static Ranks *open_ranks(int count, SlotHome home) {
    Ranks *ranks = xcalloc(1, sizeof *ranks);
    size_t bytes = (size_t)count * RANK_SLOTS_BYTES;
    Error error;
    ranks->count = count;
    if (home == SLOTS_IN_HOST) {
        assert_int_equal(cudaMallocHost(&ranks->host, bytes), cudaSuccess);
        memset(ranks->host, 0, bytes);
    }
    for (int rank = 0; rank < count; rank++) {
        CudaDevice *device = &ranks->devices[rank];
        assert_true(cuda_device_open(device, &(CudaOptions){0}, &error));
        ranks->slots[rank] = (PeerSlots){.rank = rank,
                                         .ranks = count,
                                         .inbox = ranks->host ? ranks->host : device_alloc(device, bytes),
                                         .counts = device_alloc(device, PACK_COUNTS_BYTES),
                                         .share = 1,
                                         .patience_ms = PATIENCE_MS,
                                         .survives = true};
        assert_true(device_finish(device, &error));
    }
    for (int rank = 0; rank < count; rank++)
        for (int i = 0; i < (ranks->host ? 1 : count - 1); i++)
            ranks->slots[rank].to[i] =
                (uint8_t *)ranks->slots[(rank + 1 + i) % count].inbox + (size_t)rank * RANK_SLOTS_BYTES;
    return ranks;
}

static void close_ranks(Ranks *ranks) {
    for (int rank = 0; rank < ranks->count; rank++) cuda_device_close(&ranks->devices[rank]);
    cudaFreeHost(ranks->host);
    free(ranks);
}

/* The rank `stopping`, unless it is -1, leaves out the last graph. Gives rank 0's outcome, and holds the
 * others to `wrong` = 0 if rank 0 has that. */
static bool run_trials(Ranks *ranks, int reductions, int stopping, TrialResult *result, Error *error) {
    ReductionTrial trials[MAX_FUSED_RANKS];
    for (int rank = 0; rank < ranks->count; rank++) {
        TrialOptions options = {.slots = ranks->slots[rank], .rows = ROWS, .hidden = HIDDEN, .varied = true};
        if (!trial_open(&trials[rank], &ranks->devices[rank], NULL, options, error))
            fail_msg("%s", error->message);
    }
    for (int left = reductions / TRIAL_REDUCTIONS; left > 0; left--)
        for (int rank = 0; rank < ranks->count; rank++)
            if (left > 1 || rank != stopping) trial_launch(&trials[rank], 0);
    bool ok = trial_finish(&trials[0], result, error);
    for (int rank = 1; ok && rank < ranks->count; rank++) {
        TrialResult other;
        assert_true(trial_finish(&trials[rank], &other, error));
        if (!result->wrong) assert_int_equal(other.wrong, 0);
    }
    for (int rank = 0; rank < ranks->count; rank++) trial_close(&trials[rank]);
    return ok;
}

static void expect_right_sums(int count, SlotHome home, int reductions) {
    Ranks *ranks = open_ranks(count, home);
    TrialResult result;
    Error error;
    if (!run_trials(ranks, reductions, -1, &result, &error)) fail_msg("%s", error.message);
    assert_int_equal(result.silent_rank, -1);
    assert_int_equal(result.wrong, 0);
    uint32_t done = 0;
    copy_from_gpu(&ranks->devices[0], &done, ranks->slots[0].counts, sizeof done);
    assert_int_equal(done, reductions);
    close_ranks(ranks);
}

static void short_runs_of_any_number_of_ranks(void **state) {
    (void)state;
    for (int count = 2; count <= MAX_FUSED_RANKS; count++) expect_right_sums(count, SLOTS_IN_PEERS, 1600);
}

static void short_runs_through_host_memory(void **state) {
    (void)state;
    expect_right_sums(2, SLOTS_IN_HOST, 8000);
    expect_right_sums(4, SLOTS_IN_HOST, 8000);
}

static void a_million_of_two_ranks(void **state) {
    (void)state;
    expect_right_sums(2, SLOTS_IN_PEERS, 1000 * 1000);
}

static void a_million_of_four_ranks(void **state) {
    (void)state;
    expect_right_sums(4, SLOTS_IN_PEERS, 1000 * 1000);
}

/* From 2^-40 to 2^40, with zeros of both signs. Rank 1 has a NaN and an infinity in the first two packs. */
static float any_sum(int rank, int i) {
    if (rank == 1 && (i == 3 || i == PACK_VALUES + 4)) return i == 3 ? NAN : -INFINITY;
    uint64_t bits = mix64((uint64_t)i * MAX_FUSED_RANKS + rank);
    float size = bits % 64 ? ldexpf(1 + (float)(bits >> 40) / (1 << 24), (int)(mix64(i) % 81) - 40) : 0;
    return bits >> 8 & 1 ? -size : size;
}

static void short_sums_are_of_bf16_terms_in_the_order_of_the_ranks(void **state) {
    (void)state;
    Ranks *ranks = open_ranks(4, SLOTS_IN_PEERS);
    static float values[HIDDEN];
    FusedAllReduce reductions[4];
    for (int rank = 0; rank < 4; rank++) {
        CudaDevice *device = &ranks->devices[rank];
        reductions[rank] = (FusedAllReduce){.slots = ranks->slots[rank],
                                            .rows = 1,
                                            .hidden = HIDDEN,
                                            .polls_sums = true,
                                            .guard = device->guard};
        for (int i = 0; i < HIDDEN; i++) values[i] = any_sum(rank, i);
        reductions[rank].sums = copy_to_gpu(device, values, sizeof values);
        for (int i = 0; i < HIDDEN; i++) values[i] = any_sum(4, i);
        reductions[rank].residual = copy_to_gpu(device, values, sizeof values);
    }
    for (int rank = 0; rank < 4; rank++) {
        Launch launch = {.grid = {.x = HIDDEN / PACK_VALUES / FUSED_THREADS, .y = 1, .z = 1},
                         .threads = FUSED_THREADS,
                         .stream = ranks->devices[rank].streams[MAIN_STREAM]};
        launch_fused_all_reduce(&launch, &reductions[rank]);
    }
    for (int rank = 0; rank < 4; rank++) {
        copy_from_gpu(&ranks->devices[rank], values, reductions[rank].residual, sizeof values);
        for (int i = 0; i < HIDDEN; i++) {
            float expected = any_sum(4, i);
            for (int other = 0; other < 4; other++)
                expected += bf16_to_float(bf16_from_float(any_sum(other, i)));
            if (i < 2 * PACK_VALUES ? !isnan(values[i]) : values[i] != expected)
                fail_msg("value %d of rank %d is %g, expected %g", i, rank, values[i], expected);
        }
    }
    close_ranks(ranks);
}

/* Whole numbers, whose sums are exact. The rows differ in size, so each needs its own factor. */
static float whole_term(int rank, int i, int hidden) {
    int row = i / hidden;
    return (float)((1 + row) * ((int)(mix64((uint64_t)i * MAX_FUSED_RANKS + rank) % 31) - 15));
}

static void expect_normed_sums(int hidden) {
    enum { RANKS = 2, RESIDUAL_TERM = RANKS, WEIGHTS_TERM };
    static float values[ROWS * MAX_FUSED_NORM_WIDTH];
    static Bf16 normed[ROWS * MAX_FUSED_NORM_WIDTH];
    Ranks *ranks = open_ranks(RANKS, SLOTS_IN_PEERS);
    FusedAllReduce reductions[RANKS];
    for (int rank = 0; rank < RANKS; rank++) {
        CudaDevice *device = &ranks->devices[rank];
        float *inputs[3];
        for (int input = 0; input < 3; input++) {
            int term = (int[]){rank, RESIDUAL_TERM, WEIGHTS_TERM}[input];
            for (int i = 0; i < ROWS * hidden; i++) values[i] = whole_term(term, i, hidden);
            inputs[input] = copy_to_gpu(device, values, sizeof values);
        }
        reductions[rank] = (FusedAllReduce){.slots = ranks->slots[rank],
                                            .sums = inputs[0],
                                            .residual = inputs[1],
                                            .rows = ROWS,
                                            .hidden = hidden,
                                            .norm = {.kind = NORM_RMS, .weight = inputs[2], .eps = 10},
                                            .normed = copy_to_gpu(device, normed, sizeof normed),
                                            .guard = device->guard};
    }
    for (int rank = 0; rank < RANKS; rank++) {
        int blocks = CEIL_DIV(hidden, FUSED_BLOCK_VALUES);
        Launch launch = {.grid = {.x = blocks, .y = ROWS, .z = 1},
                         .threads = FUSED_THREADS,
                         .cluster = blocks,
                         .stream = ranks->devices[rank].streams[MAIN_STREAM]};
        launch_fused_all_reduce(&launch, &reductions[rank]);
    }

    double squares[ROWS] = {0};
    for (int i = 0; i < ROWS * hidden; i++) {
        values[i] = 0;
        for (int term = 0; term <= RESIDUAL_TERM; term++) values[i] += whole_term(term, i, hidden);
        squares[i / hidden] += values[i] * values[i];
    }
    for (int rank = 0; rank < RANKS; rank++) {
        copy_from_gpu(&ranks->devices[rank], normed, reductions[rank].normed, sizeof normed);
        for (int i = 0; i < ROWS * hidden; i++) {
            double expected = values[i] * whole_term(WEIGHTS_TERM, i % hidden, hidden) /
                              sqrt(squares[i / hidden] / hidden + 10);
            if (!(fabs(bf16_to_float(normed[i]) - expected) <= fabs(expected) / 255))
                fail_msg("value %d of rank %d is %g, expected %g", i, rank, bf16_to_float(normed[i]),
                         expected);
        }
    }
    close_ranks(ranks);
}

static void short_sums_are_normed_at_any_width(void **state) {
    (void)state;
    CudaDevice device;
    Error error;
    assert_true(cuda_device_open(&device, &(CudaOptions){0}, &error));
    bool has_clusters = gpu_has_clusters(&device.gpu);
    cuda_device_close(&device);
    if (!has_clusters) skip();
    static const int WIDTHS[] = {72, FUSED_BLOCK_VALUES + 8, HIDDEN, MAX_FUSED_NORM_WIDTH};
    for (size_t i = 0; i < COUNT_OF(WIDTHS); i++) expect_normed_sums(WIDTHS[i]);
}

static void short_trial_finds_wrong_terms(void **state) {
    (void)state;
    Ranks *ranks = open_ranks(2, SLOTS_IN_PEERS);
    TrialResult result;
    Error error;
    ranks->slots[1].share = 0.5F;
    assert_true(run_trials(ranks, TRIAL_REDUCTIONS, -1, &result, &error));
    assert_true(result.wrong > HIDDEN / 2);
    close_ranks(ranks);
}

static void short_trial_outlives_a_rank_that_stops(void **state) {
    (void)state;
    Ranks *ranks = open_ranks(4, SLOTS_IN_PEERS);
    TrialResult result;
    Error error;
    for (int rank = 0; rank < 4; rank++) ranks->slots[rank].patience_ms = SHORT_PATIENCE_MS;
    assert_true(run_trials(ranks, 2 * TRIAL_REDUCTIONS, 3, &result, &error));
    assert_in_range(result.silent_rank, 1, 3);
    assert_true(result.wrong > 0);
    close_ranks(ranks);
}

/* The trap ends this process's use of the GPU, so it comes last. */
static void short_wait_names_a_rank_that_stops(void **state) {
    (void)state;
    Ranks *ranks = open_ranks(4, SLOTS_IN_PEERS);
    TrialResult result;
    Error error;
    ranks->slots[0].patience_ms = 20 * SHORT_PATIENCE_MS;
    ranks->slots[0].survives = false;
    assert_false(run_trials(ranks, 4 * TRIAL_REDUCTIONS, 2, &result, &error));
    assert_non_null(strstr(error.message, "a reduction gave up waiting for rank 2"));
    close_ranks(ranks);
}

int main(int argc, char **argv) {
    /* Streams that share a hardware queue, or a kernel that is loaded at its first use, would wait for a
     * kernel that waits for them. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    setenv("CUDA_MODULE_LOADING", "EAGER", 1);
    if (!find_gpu()) return status_without_gpu();
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(short_sums_are_of_bf16_terms_in_the_order_of_the_ranks),
        cmocka_unit_test(short_sums_are_normed_at_any_width),
        cmocka_unit_test(short_runs_of_any_number_of_ranks),
        cmocka_unit_test(short_runs_through_host_memory),
        cmocka_unit_test(short_trial_finds_wrong_terms),
        cmocka_unit_test(short_trial_outlives_a_rank_that_stops),
        cmocka_unit_test(a_million_of_two_ranks),
        cmocka_unit_test(a_million_of_four_ranks),
        cmocka_unit_test(short_wait_names_a_rank_that_stops)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
