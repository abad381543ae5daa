#include "model/keys.h"

#include "base/words.h"
#include "model/rope.h"

static const char COMMON_KEYS[] =
    "model_type hidden_size intermediate_size vocab_size num_hidden_layers num_attention_heads "
    "num_key_value_heads head_dim attention_bias hidden_act max_position_embeddings "
    "original_max_position_embeddings rope_theta rope_scaling rope_parameters tie_word_embeddings dtype "
    "torch_dtype quantization_config compression_config eos_token_id";

/* Lines written for vLLM set these, and nothing here depends on them. */
static const char IDLE_KEYS[] =
    "architectures auto_map bos_token_id pad_token_id use_cache num_nextn_predict_layers";

static const struct {
    const char *keys;
    const char *neutral; /* as JSON, the value that changes nothing; or NULL */
} FOREIGN_KEYS[] = {
    {"attn_logit_softcapping final_logit_softcapping logits_soft_cap", "0"},
    {"attention_multiplier query_pre_attn_scalar clip_qkv swiglu_limit scale_depth", NULL},
    {"sliding_window attention_chunk_size layer_types no_rope_layers", NULL},
    {"embedding_multiplier residual_multiplier scale_emb logits_scaling logit_scale", "1"},
    {"partial_rotary_factor rotary_pct routed_scaling_factor n_group moe_layer_freq", "1"},
    {"use_qk_norm qk_layernorm mlp_bias alibi rope_interleave rope_interleaved use_bidirectional_attention",
     "false"},
    {"is_causal use_gated_activation", "true"},
    {"scoring_func", "\"softmax\""},
};

/* An override of the first key would be lost beside the second. */
static const char *const OUTRANKED[][2] = {
    {"rope_parameters", "rope_scaling"},          {"rope_scaling", "rope_parameters"},
    {"sliding_window_pattern", "layer_types"},    {"use_sliding_window", "layer_types"},
    {"full_attention_interval", "layer_types"},   {"max_window_layers", "layer_types"},
    {"first_k_dense_replace", "mlp_layer_types"}, {"num_local_experts", "num_experts"},
    {"num_local_experts", "n_routed_experts"},
};

static bool is_read(const Family *family, const char *key) {
    return is_listed(COMMON_KEYS, " ", key) || is_listed(family->keys, " ", key);
}

/* The key's row of FOREIGN_KEYS, or -1. */
static int find_foreign(const char *key) {
    for (int i = 0; i < (int)COUNT_OF(FOREIGN_KEYS); i++)
        if (is_listed(FOREIGN_KEYS[i].keys, " ", key)) return i;
    return -1;
}

void keys_lift_text_config(json_t *settings) {
    const char *key;
    json_t *value, *inner = json_incref(json_object_get(settings, "text_config"));
    if (inner && json_is_word(json_object_get(settings, "model_type"), "cohere2_vision")) {
        json_t *type = json_object_get(inner, "model_type");
        json_object_set_new(settings, "model_type", type ? json_incref(type) : json_string("cohere2"));
    }
    json_object_foreach(inner, key, value) {
        bool stays =
            strcmp(key, "model_type") == 0 || strcmp(key, "text_config") == 0 ||
            (strcmp(key, "tie_word_embeddings") == 0 && json_is_true(json_object_get(settings, key)));
        if (!stays) json_object_set(settings, key, value);
    }
    json_object_clear(inner);
    json_decref(inner);
}

void keys_override(json_t *settings, json_t *overrides, Error *error) {
    keys_lift_text_config(overrides);
    if (json_is_object(json_object_get(overrides, "text_config"))) json_object_del(overrides, "text_config");
    Config flag = {overrides, "--hf-overrides", error}, stored = {settings, "config.json", error};
    const Family *family = family_find(json_object_get(overrides, "model_type") ? flag : stored);
    const char *key;
    json_t *value;
    json_object_foreach(overrides, key, value) {
        if (!is_read(family, key) && !json_object_get(settings, key) && !is_listed(IDLE_KEYS, " ", key) &&
            find_foreign(key) < 0)
            config_fail(flag,
                        "\"%.100s\" is no key of this config.json, or of a %s model; correct its spelling, "
                        "or leave it out",
                        key, family->model_type);
    }
    rope_lift_keys(settings);
    for (size_t i = 0; i < COUNT_OF(OUTRANKED); i++)
        if (json_object_get(overrides, OUTRANKED[i][0])) json_object_del(settings, OUTRANKED[i][1]);
    json_object_update(settings, overrides);
}

static bool has_value(const json_t *value, const char *text) {
    json_t *wanted = text ? json_loads(text, JSON_DECODE_ANY, NULL) : NULL;
    bool same = json_is_number(value) && json_is_number(wanted)
                    ? json_number_value(value) == json_number_value(wanted)
                    : json_equal(value, wanted);
    json_decref(wanted);
    return same;
}

/* Keys that only describe what the family does anyway. */
static bool restates_family(const Family *family, Config config, const char *key, const json_t *value) {
    if (strcmp(key, "use_qk_norm") == 0) return strncmp(family->model_type, "qwen3", strlen("qwen3")) == 0;
    if (strcmp(key, "sliding_window") == 0)
        return json_is_false(config_find(config, "use_sliding_window")) ||
               json_number_value(value) >= json_number_value(config_find(config, "max_position_embeddings"));
    if (strcmp(key, "layer_types") != 0) return false;
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!json_is_word(json_array_get(value, i), "full_attention")) return false;
    return true;
}

static void check_key(const Family *family, Config config, const char *key, const json_t *value) {
    int row = find_foreign(key);
    if (row < 0 || !value || json_is_null(value) || is_read(family, key) ||
        has_value(value, FOREIGN_KEYS[row].neutral) || restates_family(family, config, key, value))
        return;
    config_fail(
        config,
        "\"%s\" changes the arithmetic, but is not supported for a %s model; if the model was trained "
        "without it, pass --hf-overrides '{\"%s\": null}'",
        key, family->model_type, key);
}

void keys_check(const Family *family, Config config) {
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)config.object, key, value) check_key(family, config, key, value);
    check_key(family, config, "partial_rotary_factor", rope_find(config, "partial_rotary_factor"));
}
