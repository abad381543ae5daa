#include "model/unread.h"

#include <fnmatch.h>

/* With the head; after the builder's stem. */
static const char *const TEXT_MODEL[] = {"layers.*", "embed_tokens.*", "norm.*"};

/* What goes with a matrix's codes, what quantizes activations and the cache, and tables that follow from the
 * config. */
static const char *const NO_WEIGHTS[] = {
    "*[._]scale",  "*_scale_*",      "*scales",       "*zero_point",    "*.qzeros",
    "*g_idx",      "*.weight_shape", "*amax",         "*_quantizer.*",  "*_observer.*",
    "*.[kv]_bias", "*.rotary_emb.*", "*.masked_bias", "*._extra_state",
};

/* The key of the config that decides whether such a tensor is read. The first match counts. */
static const char *const DECIDING_KEYS[][2] = {
    {"*.self_attn.[qk]_norm.*", "use_qk_norm"},
    {"*.self_attn.*.bias", "attention_bias"},
    {"*.shared_experts.*", "n_shared_experts"},
    {"*.mlp.*_proj.bias", "mlp_bias"},
};

static bool matches(const char *pattern, const char *name) { return fnmatch(pattern, name, 0) == 0; }

static bool matches_any(const char *const *patterns, size_t count, const char *name) {
    for (size_t i = 0; i < count; i++)
        if (matches(patterns[i], name)) return true;
    return false;
}

/* Some quantizers give every matrix a bias. */
static bool is_zero_bias(const Tensor *tensor) {
    if (!matches("*.bias", tensor->name) || !tensor_is_float(tensor)) return false;
    for (size_t i = 0; i < tensor->count; i++)
        if (load_float(tensor->data, tensor->dtype, i) != 0) return false;
    return true;
}

/* Empty if the name has another. */
static const char *after_stem(const Builder *builder, const char *name) {
    size_t length = strlen(builder->stem);
    return strncmp(name, builder->stem, length) == 0 ? name + length : "";
}

/* -1 outside the layers. */
static int layer_of(const Builder *builder, const char *name) {
    const char *rest = after_stem(builder, name);
    long layer = matches("layers.*", rest) ? strtol(rest + strlen("layers."), NULL, 10) : -1;
    return (int)MAX(MIN(layer, MAX_LAYERS), -1);
}

static bool is_mtp_layer(const Builder *builder, int layer) {
    static const char *const marks[] = {"enorm", "hnorm", "eh_proj", "shared_head.norm"};
    for (size_t i = 0; layer >= builder->layers && i < COUNT_OF(marks); i++)
        if (checkpoint_find(builder->checkpoint, layer_name(builder, layer, "%s.weight", marks[i]).text))
            return true;
    return false;
}

static bool is_text_weight(const Builder *builder, const Tensor *tensor) {
    return !matches_any(NO_WEIGHTS, COUNT_OF(NO_WEIGHTS), tensor->name) &&
           (matches_any(TEXT_MODEL, COUNT_OF(TEXT_MODEL), after_stem(builder, tensor->name)) ||
            matches("lm_head.*", tensor->name)) &&
           !is_zero_bias(tensor) && !is_mtp_layer(builder, layer_of(builder, tensor->name));
}

static const char *deciding_key(const Builder *builder, const char *name) {
    if (layer_of(builder, name) >= builder->layers) return "num_hidden_layers";
    if (matches("*.shared_experts.*", name) && config_find(builder->config, "num_shared_experts"))
        return "num_shared_experts";
    for (size_t i = 0; i < COUNT_OF(DECIDING_KEYS); i++)
        if (matches(DECIDING_KEYS[i][0], name)) return DECIDING_KEYS[i][1];
    return NULL;
}

void unread_check(Builder *builder, const json_t *overrides) {
    const Tensor *tensor = NULL;
    while (config_ok(builder->config) && (tensor = checkpoint_next_unread(builder->checkpoint, tensor))) {
        if (!is_text_weight(builder, tensor)) continue;
        const char *key = deciding_key(builder, tensor->name);
        if (key && json_object_get(overrides, key)) continue;
        Error advice = {"check that it belongs to these weights, and that \"model_type\" is right"};
        if (key)
            error_format(
                &advice,
                "correct \"%s\", or to leave such weights out on purpose, give that key with --hf-overrides",
                key);
        config_fail(builder->config, "the model that it describes does not use tensor %.200s in %s; %s",
                    tensor->name, tensor->file, advice.message);
    }
}
