#include "model/generation.h"

#include "base/memory.h"
#include "base/words.h"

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

const GenerationDefaults NEUTRAL_DEFAULTS = {.temperature = 1, .top_p = 1, .repetition_penalty = 1};

bool generation_knows(const char *key) {
    return is_listed("temperature top_p top_k min_p repetition_penalty presence_penalty frequency_penalty "
                     "max_new_tokens skip_special_tokens",
                     " ", key);
}

void generation_lay_over(GenerationDefaults *defaults, Config config) {
    GenerationDefaults old = *defaults;
    int top_k = config_int(config, "top_k", old.top_k, -1, INT_MAX);
    *defaults = (GenerationDefaults){
        .temperature = config_number(config, "temperature", old.temperature, 0, 1e6),
        .top_p = config_number(config, "top_p", old.top_p, 1e-9, 1),
        .min_p = config_number(config, "min_p", old.min_p, 0, 1),
        .repetition_penalty = config_number(config, "repetition_penalty", old.repetition_penalty, 1e-6, 1e6),
        .presence_penalty = config_number(config, "presence_penalty", old.presence_penalty, -2, 2),
        .frequency_penalty = config_number(config, "frequency_penalty", old.frequency_penalty, -2, 2),
        .top_k = MAX(top_k, 0), /* -1 also means none */
        .max_new_tokens = config_int(config, "max_new_tokens", old.max_new_tokens, 0, INT_MAX),
        .keep_special_tokens = !config_bool(config, "skip_special_tokens", !old.keep_special_tokens),
    };
}

void generation_read(ModelInfo *info, Config model, const char *folder, int vocab) {
    json_t *file = config_read(folder, GENERATION_FILE, true, model.error);
    Config config = {file, GENERATION_FILE, model.error};
    read_eos(info, config_find(config, "eos_token_id") ? config : model, vocab);
    info->defaults = NEUTRAL_DEFAULTS;
    generation_lay_over(&info->defaults, config);
    json_decref(file);
}
