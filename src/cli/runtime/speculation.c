#include "cli/runtime/speculation.h"

#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/config.h"

/* A fixed depth pays for every match, so it takes vLLM's longer ones. */
enum { FIXED_DEPTH_NGRAM = 5, LEAST_NGRAM = 2 };

#define NGRAM_NAMES "ngram", "[ngram]", "ngram_gpu"
#define MTP_NAMES                                                                                            \
    "mtp", "glm4_moe_mtp", "glm4_moe_lite_mtp", "glm5_next_mtp", "deepseek_mtp", "qwen3_5_mtp",              \
        "qwen3_next_mtp"

static bool is_among(const char *text, const char *const *names) {
    while (*names && strcmp(*names, text) != 0) names++;
    return *names != NULL;
}

static void add_short_form(Config config, const Flags *flags, const char *flag, const char *key) {
    json_t *value = flags_json(flags, flag);
    if (value && config_find(config, key))
        config_fail(config, "\"%s\" is also given by --%s; leave one of them out", key, flag);
    if (value) json_object_set((json_t *)config.object, key, value);
}

/* vLLM's own choices of kernel, placement and verification, none of which changes what a reply may be. */
static bool is_idle(const char *key, const json_t *value) {
    if (strcmp(key, "rejection_sample_method") == 0)
        return json_is_word(value, "standard") || json_is_word(value, "block");
    return is_among(key,
                    CHOICES("attention_backend", "code_revision", "disable_by_batch_size",
                            "disable_padded_drafter_batch", "draft_decode_context_parallel_size",
                            "draft_enable_eplb", "draft_lm_head_quantization", "draft_load_config",
                            "draft_sample_method", "draft_temperature_scale", "draft_tensor_parallel_size",
                            "enable_adaptive_verification", "enforce_eager", "index_share_for_mtp_iteration",
                            "kv_cache_dtype", "max_model_len", "moe_backend", "parallel_drafting",
                            "num_speculative_tokens_per_batch_size", "prefill_context_kv_only",
                            "prefill_skip_draft_verification", "quantization", "use_local_argmax_reduction"));
}

static void check_keys(Config config) {
    const char *const *known =
        CHOICES("method", "num_speculative_tokens", "model", "revision", "draft_head_bits",
                "prompt_lookup_min", "prompt_lookup_max", "synthetic_acceptance_rates");
    const char *key;
    const json_t *value;
    json_object_foreach((json_t *)config.object, key, value) {
        if (!is_among(key, known) && !is_idle(key, value))
            config_fail(
                config,
                "the key \"%.100s\" is not supported; expected method, num_speculative_tokens, model, "
                "revision, draft_head_bits, prompt_lookup_min, prompt_lookup_max or "
                "synthetic_acceptance_rates",
                key);
    }
}

void speculation_log_idle(const Flags *flags) {
    const char *key;
    const json_t *value;
    json_object_foreach(flags_json(flags, "speculative-config"), key, value) {
        if (is_idle(key, value))
            log_info("Accepted without effect, as nibble has no use for it: --speculative-config.%s", key);
    }
}

static void read_mtp(Speculation *speculation, Config config, const char *model) {
    speculation->model = model;
    speculation->revision = config_string(config, "revision", NULL);
    if (speculation->revision && !model)
        config_fail(config, "\"revision\" belongs to \"model\"; give that too, or use --revision");
    int bits = config_int(config, "draft_head_bits", 8, 4, 16);
    if (bits != 4 && bits != 8 && bits != 16)
        config_fail(config, "\"draft_head_bits\" is %d, expected 4, 8, or 16 for the model's own head", bits);
    speculation->head_bits = bits == 16 ? 0 : bits;
}

/* As in vLLM, a size that is left out equals the other. */
static void read_lookup(Speculation *speculation, Config config) {
    DraftRules *rules = &speculation->rules;
    int least = config_int(config, "prompt_lookup_min", 0, 1, MAX_NGRAM);
    int most = config_int(config, "prompt_lookup_max", least, MAX(least, 1), MAX_NGRAM);
    rules->by_length = speculation->varies_depth;
    if (most) {
        rules->ngram_min = least ? least : most;
        rules->ngram_max = most;
    } else {
        rules->ngram_min = speculation->varies_depth ? LEAST_NGRAM : FIXED_DEPTH_NGRAM;
        rules->ngram_max = speculation->varies_depth ? MAX_NGRAM : FIXED_DEPTH_NGRAM;
    }
}

/* Each rate is the chance that a draft and all before it are accepted. After the last, they go on falling by
 * the same factor. */
static void read_rates(Speculation *speculation, Config config) {
    const json_t *rates = config_array(config, "synthetic_acceptance_rates");
    float *forced = speculation->rules.forced;
    speculation->rules.forces = json_array_size(rates) > 0;
    double before = 1;
    for (int i = 0; speculation->rules.forces && i < MAX_DRAFTS; i++) {
        const json_t *given = json_array_get(rates, i);
        double rate = given ? json_number_value(given) : before * forced[i - 1];
        if (given && (!json_is_number(given) || rate < 0 || rate > before))
            config_fail(
                config,
                "\"synthetic_acceptance_rates\" must fall from at most 1 to at least 0, as in [0.8, 0.6]");
        forced[i] = before > 0 ? (float)(rate / before) : 0;
        before = rate;
    }
}

static void read_settings(Speculation *speculation, Config config) {
    check_keys(config);
    const char *model = config_string(config, "model", NULL), *implied = speculation->given ? "mtp" : "auto";
    if (model && is_among(model, CHOICES(NGRAM_NAMES))) {
        implied = model;
        model = NULL;
    }
    const char *method = config_string(config, "method", implied);
    if (strcmp(method, "none") == 0) return;
    bool is_auto = strcmp(method, "auto") == 0;
    speculation->gives_way = is_auto && !model;
    speculation->mtp = is_auto || is_among(method, CHOICES(MTP_NAMES));
    if (!speculation->mtp && !is_among(method, CHOICES(NGRAM_NAMES)))
        config_fail(config,
                    "the method \"%.100s\" is not supported; use mtp for GLM or Qwen3.5, ngram for any "
                    "model, auto or none",
                    method);
    speculation->varies_depth = !config_find(config, "num_speculative_tokens");
    speculation->drafts = config_int(config, "num_speculative_tokens", MAX_DRAFTS, 1, MAX_DRAFTS);
    if (speculation->mtp)
        read_mtp(speculation, config, model);
    else if (model)
        config_fail(config, "\"model\" is %.200s, but the method ngram uses none; leave it out", model);
    if (!speculation->mtp || is_auto || speculation->varies_depth) read_lookup(speculation, config);
    read_rates(speculation, config);
}

bool speculation_read(Speculation *speculation, const Flags *flags, Error *error) {
    *speculation = (Speculation){0};
    error->message[0] = 0;
    json_t *settings = json_object();
    json_object_update(settings, flags_json(flags, "speculative-config"));
    Config config = {settings, "--speculative-config", error};
    add_short_form(config, flags, "spec-method", "method");
    add_short_form(config, flags, "spec-tokens", "num_speculative_tokens");
    add_short_form(config, flags, "spec-model", "model");
    speculation->given = json_object_size(settings) > 0;
    read_settings(speculation, config);
    if (speculation->rules.forces && !flags_is(flags, "load-format", "dummy"))
        config_fail(config,
                    "\"synthetic_acceptance_rates\" makes replies wrong, so it needs --load-format dummy");
    json_decref(settings);
    return config_ok(config);
}
