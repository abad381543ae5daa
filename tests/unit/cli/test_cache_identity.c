/* Flags that only a GPU takes keep their pages apart on disk. The CPU's back end stands in for the GPU's,
 * which no command line allows. tests/tiers has the other flags. */
#include <glob.h>

#include "backend/cpu/cpu_backend.h"
#include "checkpoint/scratch.h"
#include "cli/commands.h"
#include "cli/runtime/tier_flags.h"

/* Loads a model with a disk tier and one more flag, and counts the stores that the folder then has. */
static size_t stores_after(Scratch *scratch, const char *flag) {
    const char *words[] = {scratch->folder, "--load-format=dummy", "--kv-cache-dir", scratch->folder, flag};
    const Limits limits = {.max_len = 16, .max_slots = 1, .max_rows = 16, .cache_bytes = 1 << 20};
    Error *error = &scratch->error;
    Runtime runtime = {0};
    Flags *flags = flags_parse(COMMAND_SERVE, COUNT_OF(words), words, error);
    bool ok = flags && runtime_open_model(&runtime, flags, error);
    if (ok) runtime.device.backend = cpu_backend_open(&(CpuOptions){.threads = 1}, error);
    ok = ok && runtime.device.backend && tier_flags_apply(&runtime, error);
    Backend *tiered = runtime.device.backend;
    ok = ok && tiered->load(tiered, model_program(runtime.model), &limits, &runtime.plan, error);
    if (!ok) fail_msg("%s", error->message);
    runtime_close(&runtime, NULL);
    flags_free(flags);

    char *pattern = xasprintf("%s/*.index", scratch->folder);
    glob_t found;
    assert_int_equal(glob(pattern, 0, NULL, &found), 0);
    size_t count = found.gl_pathc;
    globfree(&found);
    free(pattern);
    return count;
}

static void each_setting_has_a_store_of_its_own(void **state) {
    static const char *const flags[] = {"--max-num-seqs=1",  "--imitate-ranks=2",
                                        "--imitate-ranks=4", "--imitate-shared-memory=100K",
                                        "--kernel=mma",      "--quantize-activations=8"};
    put_json(*state, "config.json",
             "{'model_type': 'llama', 'hidden_size': 64, 'intermediate_size': 64, 'vocab_size': 50,"
             "'num_hidden_layers': 1, 'num_attention_heads': 2, 'max_position_embeddings': 16}");
    for (size_t i = 0; i < COUNT_OF(flags); i++) assert_int_equal(stores_after(*state, flags[i]), i + 1);
    assert_int_equal(stores_after(*state, "--imitate-ranks=2"), COUNT_OF(flags));
    assert_int_equal(stores_after(*state, "--max-num-seqs=2"), COUNT_OF(flags));
}

int main(void) {
    const struct CMUnitTest tests[] = {SCRATCH_TEST(each_setting_has_a_store_of_its_own)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
