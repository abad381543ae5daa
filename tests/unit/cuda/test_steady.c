/* Loading takes the planned bytes. Steady decoding never waits for the GPU, allocates nothing, and launches
 * no more kernels than planned.
 * The linker sends the calls of the back end through the wrappers here. Needs a GPU. */
#include <semaphore.h>
#include <stdatomic.h>
#include <time.h>

#include "backend/cuda/cuda_backend.h"
#include "checkpoint/scratch.h"
#include "cuda/gpu.h"
#include "model/model.h"

enum {
    LAYERS = 4,
    PROMPT = 5,
    PAGES = 4,
    MOST_STREAMS = 20,
    WARM_ROUNDS = 4,
    ROUNDS = 11,
    PATIENCE_SECONDS = 10
};

typedef struct {
    const char *family;
    int streams, drafts;
    int layer_kernels, other_kernels; /* the plan for a step */
    bool varies_depth;                /* the plan is then a bound */
} Case;

static struct {
    cudaStream_t stream;
    size_t allocations, kernels;
    size_t device_bytes; /* taken and not given back */
    size_t latest_bytes;
    struct {
        cudaGraphExec_t ready;
        size_t nodes;
    } graphs[256];
    size_t graph_count;
} seen;

/* NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp, bugprone-macro-parentheses) */
#define WRAP(type, name, parameters, note, ...)                                                              \
    type __real_##name parameters;                                                                           \
    type __wrap_##name parameters {                                                                          \
        type result = __real_##name(__VA_ARGS__);                                                            \
        note;                                                                                                \
        return result;                                                                                       \
    }

/* While loading, only the latest block is ever freed: the upload's. */
static void note_allocation(size_t bytes) {
    seen.allocations++;
    seen.device_bytes += bytes;
    seen.latest_bytes = bytes;
}

static void note_graph(cudaGraphExec_t ready, cudaGraph_t graph) {
    CHECK(seen.graph_count < COUNT_OF(seen.graphs));
    seen.graphs[seen.graph_count].ready = ready;
    cudaGraphGetNodes(graph, NULL, &seen.graphs[seen.graph_count++].nodes);
}

static void note_graph_launch(cudaGraphExec_t ready, cudaStream_t stream) {
    seen.stream = stream;
    for (size_t i = 0; i < seen.graph_count; i++)
        if (seen.graphs[i].ready == ready) seen.kernels += seen.graphs[i].nodes;
}

WRAP(void *, xmalloc, (size_t bytes), seen.allocations++, bytes)
WRAP(void *, xcalloc, (size_t count, size_t size), seen.allocations++, count, size)
WRAP(cudaError_t, cudaMalloc, (void **out, size_t bytes), note_allocation(bytes), out, bytes)
WRAP(cudaError_t, cudaFree, (void *block), seen.device_bytes -= seen.latest_bytes, block)
WRAP(cudaError_t, cudaMallocHost, (void **out, size_t bytes), seen.allocations++, out, bytes)
WRAP(cudaError_t, cudaLaunchKernelExC,
     (const cudaLaunchConfig_t *config, const void *kernel, void **arguments), seen.kernels++, config, kernel,
     arguments)
WRAP(cudaError_t, cudaGraphInstantiate, (cudaGraphExec_t * out, cudaGraph_t graph, unsigned long long flags),
     (seen.allocations++, note_graph(*out, graph)), out, graph, flags)
WRAP(cudaError_t, cudaGraphLaunch, (cudaGraphExec_t ready, cudaStream_t stream),
     note_graph_launch(ready, stream), ready, stream)
/* NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp, bugprone-macro-parentheses) */

/* Holds the GPU's queue still. Whatever waits for the GPU meanwhile, by any call, outlasts its patience. */
typedef struct {
    sem_t open;
    atomic_bool gave_up;
} Gate;

static void hold_queue(void *argument) {
    Gate *gate = argument;
    struct timespec until = {time(NULL) + PATIENCE_SECONDS, 0};
    gate->gave_up = sem_timedwait(&gate->open, &until) != 0;
}

static void await_step(Backend *backend) {
    StepResult result;
    Error error;
    if (!backend->wait(backend, &result, &error)) fail_msg("%s", error.message);
}

static void prefill(Backend *backend, int streams) {
    static const int32_t words[PROMPT] = {1, 2, 3, 1, 2};
    Admission admissions[MOST_STREAMS];
    PageUpdate pages[MOST_STREAMS * PAGES];
    Entry entries[MOST_STREAMS];
    for (int i = 0; i < streams; i++) {
        Sampling sampling = {.seed = i, .temperature = 1, .top_p = 0.9F, .repetition_penalty = 1.1F};
        admissions[i] = (Admission){sampling, i, .token_count = PROMPT, .prompt_count = PROMPT};
        entries[i] = (Entry){i, 0, PROMPT, 1, 1, 0, .mask = -1};
    }
    for (int i = 0; i < streams * PAGES; i++) pages[i] = (PageUpdate){i / PAGES, 0, i % PAGES, i};
    backend->submit(backend, &(Step){.admissions = admissions,
                                     .pages = pages,
                                     .entries = entries,
                                     .words = words,
                                     .admission_count = streams,
                                     .page_count = streams * PAGES,
                                     .entry_count = streams,
                                     .word_count = PROMPT});
    await_step(backend);
}

/* Among them are steps with both graphs, with only the layers', and with none. */
static int depth_of(const Case *test, int index, int stream) {
    static const int DEPTHS[] = {0, 0, 1, 3, 3, 7, 2, 5};
    if (!test->varies_depth) return test->drafts;
    int depth = DEPTHS[index % COUNT_OF(DEPTHS)];
    return depth > 3 ? MAX(0, depth - stream) : depth;
}

static int mtp_drafts_of(const Case *test, int index) {
    return strcmp(test->family, "cohere2") != 0 ? MIN(depth_of(test, index + 1, 0), 3) : 0;
}

/* Every other step has masks, logprobs and a new page. */
static void decode(Backend *backend, const Case *test, int index) {
    static uint32_t masks[MOST_STREAMS * 32];
    memset(masks, 0xFF, sizeof masks);
    int rows = depth_of(test, index, 0) + 1, more = index % 2;
    Entry entries[MOST_STREAMS];
    for (int i = 0; i < test->streams; i++) {
        int own = depth_of(test, index, i) + 1;
        entries[i] = (Entry){i,
                             PROMPT + index * (test->drafts + 1),
                             own,
                             own,
                             1,
                             more ? 2 : -1,
                             more ? 0 : -1,
                             .mtp_drafts = mtp_drafts_of(test, index)};
    }
    backend->submit(backend, &(Step){.pages = &(PageUpdate){0, 0, PAGES - 1, PAGES - 1},
                                     .page_count = more,
                                     .entries = entries,
                                     .entry_count = test->streams,
                                     .verifying_count = test->drafts ? test->streams : 0,
                                     .mask_count = more * rows,
                                     .head_cut = test->varies_depth ? index % HEAD_CUTS : 0});
    if (more) backend->supply_masks(backend, masks);
}

static Model *open_model(Scratch *scratch, const Case *test) {
    char *config = xasprintf(
        "{'model_type': '%s', 'num_hidden_layers': %d, 'hidden_size': 256, 'intermediate_size': 256,"
        "'vocab_size': 256, 'num_attention_heads': 2, 'num_key_value_heads': 2, 'first_k_dense_replace': 0,"
        "'max_position_embeddings': 256, 'sliding_window_pattern': 1, 'n_routed_experts': 8,"
        "'num_experts_per_tok': 2, 'moe_intermediate_size': 128, 'q_lora_rank': 128, "
        "'num_nextn_predict_layers': 1,"
        "'kv_lora_rank': 128, 'qk_rope_head_dim': 64, 'qk_nope_head_dim': 64, 'v_head_dim': 128}",
        test->family, LAYERS);
    put_json(scratch, "config.json", config);
    free(config);
    Model *model = model_open(&(ModelOptions){.folder = scratch->folder,
                                              .dummy = true,
                                              .mtp = test->drafts && strcmp(test->family, "cohere2") != 0},
                              &scratch->error);
    if (!model) fail_msg("%s", scratch->error.message);
    return model;
}

static void check_case(Scratch *scratch, const Case *test) {
    seen.graph_count = 0;
    seen.device_bytes = 0;
    Model *model = open_model(scratch, test);
    Backend *backend = cuda_backend_open(&(CudaOptions){0}, &(Gpu){0}, &scratch->error);
    Limits limits = {256,
                     MOST_STREAMS,
                     256,
                     2,
                     .cache_bytes = 64 << 20,
                     .drafts = test->drafts,
                     .varies_depth = test->varies_depth,
                     .draft_rules.ngram_max = 3};
    Plan plan;
    if (!backend || !backend->load(backend, model_program(model), &limits, &plan, &scratch->error)) {
        fail_msg("%s", scratch->error.message);
        return;
    }
    assert_int_equal(seen.device_bytes, plan.weight_bytes + plan.state_bytes + plan.scratch_bytes +
                                            (plan.page_count + 1) * plan.page_bytes);
    prefill(backend, test->streams);

    /* The driver may wait for the GPU when it loads a kernel, at its first launch. */
    for (int i = 0; i < WARM_ROUNDS * STEPS_IN_FLIGHT; i++) decode(backend, test, i), await_step(backend);

    for (int round = WARM_ROUNDS; round < ROUNDS; round++) {
        Gate gate = {.gave_up = false};
        sem_init(&gate.open, 0, 0);
        seen.allocations = seen.kernels = 0;
        assert_int_equal(cudaLaunchHostFunc(seen.stream, hold_queue, &gate), cudaSuccess);
        for (int i = 0; i < STEPS_IN_FLIGHT; i++) decode(backend, test, round * STEPS_IN_FLIGHT + i);
        sem_post(&gate.open);
        for (int i = 0; i < STEPS_IN_FLIGHT; i++) await_step(backend);
        if (gate.gave_up) fail_msg("a step of %s waited for the GPU", test->family);
        assert_int_equal(seen.allocations, 0);
        assert_in_range(seen.kernels / STEPS_IN_FLIGHT, LAYERS,
                        LAYERS * test->layer_kernels + test->other_kernels);
        sem_destroy(&gate.open);
    }
    backend->close(backend);
    model_close(model);
}

static void decoding_is_steady(void **state) {
    static const Case cases[] = {
        {"glm4_moe_lite", 1, 0, 10, 7, false},  {"glm4_moe_lite", 20, 0, 17, 8, false},
        {"glm4_moe", 1, 0, 8, 7, false},        {"glm4_moe", 20, 0, 13, 8, false},
        {"cohere2", 1, 0, 8, 7, false},         {"cohere2", 20, 0, 8, 7, false},
        {"glm4_moe_lite", 1, 1, 10, 29, false}, {"glm4_moe", 1, 3, 11, 60, false},
        {"cohere2", 1, 3, 8, 10, false},        {"glm4_moe_lite", 1, 7, 20, 90, true},
        {"glm4_moe", 3, 7, 20, 90, true},       {"cohere2", 20, 7, 12, 20, true},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) check_case(*state, &cases[i]);
}

int main(void) {
    if (!find_gpu()) return status_without_gpu();
    const struct CMUnitTest tests[] = {SCRATCH_TEST(decoding_is_steady)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
