#include "model/generation.h"

#include "base/memory.h"

#define GENERATION_FILE "generation_config.json"

static void add_eos(ModelInfo *info, Config config, const json_t *value, int vocab) {
    if (!json_is_integer(value) || info->eos_count == MAX_EOS_IDS) {
        config_fail(config, "\"eos_token_id\" must be a token id or a list of at most %d; correct it",
                    MAX_EOS_IDS);
        return;
    }
    /* An id outside the vocabulary is never generated. Overriding vocab_size leaves such ids behind. */
    json_int_t id = json_integer_value(value);
    if (id >= 0 && id < vocab) info->eos_ids[info->eos_count++] = (int32_t)id;
}

static void read_eos(ModelInfo *info, Config config, int vocab) {
    const json_t *ids = config_find(config, "eos_token_id");
    if (ids && !json_is_array(ids)) add_eos(info, config, ids, vocab);
    for (size_t i = 0; i < json_array_size(ids); i++) add_eos(info, config, json_array_get(ids, i), vocab);
}

void generation_read(ModelInfo *info, Config model, const char *folder, int vocab) {
    json_t *file = config_read(folder, GENERATION_FILE, true, model.error);
    Config config = {file, GENERATION_FILE, model.error};
    read_eos(info, config_find(config, "eos_token_id") ? config : model, vocab);
    int top_k = config_int(config, "top_k", 0, -1, INT_MAX);
    info->defaults = (GenerationDefaults){
        .temperature = config_number(config, "temperature", 1, 0, 1e6),
        .top_p = config_number(config, "top_p", 1, 1e-9, 1),
        .min_p = config_number(config, "min_p", 0, 0, 1),
        .repetition_penalty = config_number(config, "repetition_penalty", 1, 1e-6, 1e6),
        .presence_penalty = config_number(config, "presence_penalty", 0, -2, 2),
        .frequency_penalty = config_number(config, "frequency_penalty", 0, -2, 2),
        .top_k = MAX(top_k, 0),
        .max_new_tokens = config_int(config, "max_new_tokens", 0, 0, INT_MAX),
        .keep_special_tokens = !config_bool(config, "skip_special_tokens", true),
    };
    json_decref(file);
}
