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

static void check_keys(Config config) {
    const char *const *known = CHOICES("method", "num_speculative_tokens", "model", "revision",
                                       "draft_head_bits", "prompt_lookup_min", "prompt_lookup_max");
    /* vLLM's own choices of kernel and placement, none of which changes a reply. */
    const char *const *idle =
        CHOICES("draft_tensor_parallel_size", "enforce_eager", "disable_padded_drafter_batch",
                "max_model_len", "quantization", "moe_backend", "attention_backend", "disable_by_batch_size");
    const char *key;
    const json_t *value;
    json_object_foreach((json_t *)config.object, key, value) {
        if (is_among(key, idle))
            log_info("Accepted without effect, as nibble has no use for it: %s.%s", config.source, key);
        else if (!is_among(key, known))
            config_fail(
                config,
                "the key \"%.100s\" is not supported; expected method, num_speculative_tokens, model, "
                "revision, draft_head_bits, prompt_lookup_min or prompt_lookup_max",
                key);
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
    if (model && is_among(model, CHOICES(NGRAM_NAMES))) implied = model, model = NULL;
    const char *method = config_string(config, "method", implied);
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
