#include "cli/runtime/speculation.h"

#include <string.h>

#include "backend/step.h"
#include "base/log.h"
#include "checkpoint/config.h"

enum { USUAL_MTP_DRAFTS = 1, USUAL_NGRAM_DRAFTS = 3, USUAL_NGRAM = 5 };

#define NGRAM_NAMES "ngram", "[ngram]", "ngram_gpu"
#define MTP_NAMES "mtp", "glm4_moe_mtp", "glm4_moe_lite_mtp", "deepseek_mtp"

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
    const char *const *known = CHOICES("method", "num_speculative_tokens", "model", "revision",
                                       "draft_head_bits", "prompt_lookup_min", "prompt_lookup_max");
    const char *key;
    const json_t *value;
    json_object_foreach((json_t *)config.object, key, value) {
        if (!is_among(key, known) && !is_idle(key, value))
            config_fail(
                config,
                "the key \"%.100s\" is not supported; expected method, num_speculative_tokens, model, "
                "revision, draft_head_bits, prompt_lookup_min or prompt_lookup_max",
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
static void read_ngram(Speculation *speculation, Config config, const char *model) {
    if (model)
        config_fail(config, "\"model\" is %.200s, but the method ngram uses none; leave it out", model);
    int least = config_int(config, "prompt_lookup_min", 0, 1, MAX_NGRAM);
    speculation->ngram_max =
        config_int(config, "prompt_lookup_max", least ? least : USUAL_NGRAM, least ? least : 1, MAX_NGRAM);
    speculation->ngram_min = least ? least : speculation->ngram_max;
}

static void read_settings(Speculation *speculation, Config config) {
    check_keys(config);
    const char *model = config_string(config, "model", NULL), *implied = "mtp";
    if (model && is_among(model, CHOICES(NGRAM_NAMES))) {
        implied = model;
        model = NULL;
    }
    const char *method = config_string(config, "method", implied);
    if (strcmp(method, "none") == 0) return;
    speculation->mtp = is_among(method, CHOICES(MTP_NAMES));
    if (!speculation->mtp && !is_among(method, CHOICES(NGRAM_NAMES)))
        config_fail(config, "the method \"%.100s\" is not supported; use mtp for GLM, or ngram for any model",
                    method);
    speculation->drafts = config_int(config, "num_speculative_tokens",
                                     speculation->mtp ? USUAL_MTP_DRAFTS : USUAL_NGRAM_DRAFTS, 1, MAX_DRAFTS);
    (speculation->mtp ? read_mtp : read_ngram)(speculation, config, model);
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
    if (json_object_size(settings)) read_settings(speculation, config);
    json_decref(settings);
    return config_ok(config);
}
