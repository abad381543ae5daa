#include "cli/serve/defaults.h"

#include "base/log.h"
#include "model/generation.h"

static bool lay_folder_over(GenerationDefaults *defaults, const char *folder, Error *error) {
    json_t *file = config_read(folder, GENERATION_FILE, false, error);
    Config config = {file, GENERATION_FILE, error};
    generation_lay_over(defaults, config);
    json_decref(file);
    return config_ok(config) || error_wrap(error, "--generation-config takes auto, vllm or a folder");
}

static bool lay_flags_over(GenerationDefaults *defaults, const Flags *flags, Error *error) {
    *error = (Error){0};
    if (!flags_is(flags, "generation-config", "auto") && !flags_is(flags, "generation-config", "vllm") &&
        !lay_folder_over(defaults, flags_text(flags, "generation-config"), error))
        return false;
    Config overrides = {flags_json(flags, "override-generation-config"), "--override-generation-config",
                        error};
    generation_lay_over(defaults, overrides);
    return config_ok(overrides);
}

/* A file has many keys that do not concern sampling; in a flag, such a key is more likely a mistake. */
static void warn_of_unknown_keys(const Flags *flags) {
    const char *key;
    json_t *value;
    json_object_foreach(flags_json(flags, "override-generation-config"), key, value) {
        if (!generation_knows(key)) log_warning("--override-generation-config: '%s' has no effect", key);
    }
}

bool defaults_check(const Flags *flags, Error *error) {
    GenerationDefaults unused = NEUTRAL_DEFAULTS;
    return lay_flags_over(&unused, flags, error);
}

bool defaults_choose(ServerOptions *server, const Flags *flags, const GenerationDefaults *checkpoint,
                     Error *error) {
    GenerationDefaults defaults =
        flags_is(flags, "generation-config", "auto") ? *checkpoint : NEUTRAL_DEFAULTS;
    if (!lay_flags_over(&defaults, flags, error)) return false;
    warn_of_unknown_keys(flags);
    server->sampling = (Sampling){.seed = (uint64_t)flags_int(flags, "seed"),
                                  .temperature = (float)defaults.temperature,
                                  .top_p = (float)defaults.top_p,
                                  .min_p = (float)defaults.min_p,
                                  .top_k = defaults.top_k,
                                  .presence_penalty = (float)defaults.presence_penalty,
                                  .frequency_penalty = (float)defaults.frequency_penalty,
                                  .repetition_penalty = (float)defaults.repetition_penalty};
    server->max_new_tokens = defaults.max_new_tokens;
    server->keep_special_tokens = defaults.keep_special_tokens;

    const Sampling *sampling = &server->sampling;
    log_info("Sampling defaults: temperature %g, top_p %g, top_k %d, min_p %g, repetition_penalty %g",
             sampling->temperature, sampling->top_p, sampling->top_k, sampling->min_p,
             sampling->repetition_penalty);
    if (sampling->presence_penalty || sampling->frequency_penalty)
        log_info("Default penalties: presence_penalty %g, frequency_penalty %g", sampling->presence_penalty,
                 sampling->frequency_penalty);
    if (server->max_new_tokens)
        log_info("max_new_tokens caps every reply at %d tokens", server->max_new_tokens);
    return true;
}
