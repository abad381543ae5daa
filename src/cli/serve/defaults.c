#include "cli/serve/defaults.h"

#include <limits.h>
#include <math.h>
#include <string.h>

#include "base/json.h"
#include "base/log.h"
#include "base/memory.h"

typedef struct {
    const char *key;
    double min, max;
    float *real; /* one of these three */
    int *whole;
    bool *opposite;
} Setting;

static bool apply(const Setting *setting, const json_t *value, Error *error) {
    if (json_is_null(value)) return true;
    if (setting->opposite) {
        *setting->opposite = json_is_false(value);
        return json_is_boolean(value) || error_set(error, "%s must be true or false", setting->key);
    }
    double number = json_number_value(value);
    if (!json_is_number(value) || number < setting->min || number > setting->max ||
        (setting->whole && number != floor(number)))
        return error_set(error, "%s must be a %s from %.10g to %.10g", setting->key,
                         setting->whole ? "whole number" : "number", setting->min, setting->max);
    if (setting->whole)
        *setting->whole = (int)fmax(number, 0); /* a top_k of -1 also means none */
    else
        *setting->real = (float)number;
    return true;
}

/* A file has many keys that do not concern sampling; in a flag, such a key is more likely a mistake. */
static bool lay_over(ServerOptions *server, json_t *object, bool warn, Error *error) {
    Sampling *sampling = &server->sampling;
    const Setting settings[] = {
        {"temperature", 0, 1e6, .real = &sampling->temperature},
        {"top_p", 1e-9, 1, .real = &sampling->top_p},
        {"min_p", 0, 1, .real = &sampling->min_p},
        {"repetition_penalty", 1e-6, 1e6, .real = &sampling->repetition_penalty},
        {"presence_penalty", -2, 2, .real = &sampling->presence_penalty},
        {"frequency_penalty", -2, 2, .real = &sampling->frequency_penalty},
        {"top_k", -1, INT_MAX, .whole = &sampling->top_k},
        {"max_new_tokens", 1, INT_MAX, .whole = &server->max_new_tokens},
        {"skip_special_tokens", .opposite = &server->keep_special_tokens},
    };
    const char *key;
    json_t *value;
    json_object_foreach(object, key, value) {
        size_t i = 0;
        while (i < COUNT_OF(settings) && strcmp(settings[i].key, key) != 0) i++;
        if (i < COUNT_OF(settings) && !apply(&settings[i], value, error)) return false;
        if (i == COUNT_OF(settings) && warn)
            log_warning("--override-generation-config: '%s' has no effect", key);
    }
    return true;
}

static bool lay_file_over(ServerOptions *server, const char *folder, Error *error) {
    char *path = xasprintf("%s/generation_config.json", folder);
    json_t *file = json_read_file(path, error);
    bool ok = file && (json_is_object(file) || error_set(error, "%s must hold a JSON object", path)) &&
              (lay_over(server, file, false, error) || error_wrap(error, "%s", path));
    json_decref(file);
    free(path);
    return ok || error_wrap(error, "--generation-config takes auto, vllm or a folder");
}

static bool lay_flags_over(ServerOptions *server, const Flags *flags, bool warn, Error *error) {
    if (!flags_is(flags, "generation-config", "auto") && !flags_is(flags, "generation-config", "vllm") &&
        !lay_file_over(server, flags_text(flags, "generation-config"), error))
        return false;
    return lay_over(server, flags_json(flags, "override-generation-config"), warn, error) ||
           error_wrap(error, "--override-generation-config");
}

bool defaults_check(const Flags *flags, Error *error) {
    return lay_flags_over(&(ServerOptions){0}, flags, false, error);
}

bool defaults_choose(ServerOptions *server, const Flags *flags, const GenerationDefaults *checkpoint,
                     Error *error) {
    static const GenerationDefaults neutral = {.temperature = 1, .top_p = 1, .repetition_penalty = 1};
    bool own = flags_is(flags, "generation-config", "auto");
    const GenerationDefaults *base = own ? checkpoint : &neutral;
    server->sampling = (Sampling){.seed = (uint64_t)flags_int(flags, "seed"),
                                  .temperature = (float)base->temperature,
                                  .top_p = (float)base->top_p,
                                  .min_p = (float)base->min_p,
                                  .top_k = base->top_k,
                                  .presence_penalty = (float)base->presence_penalty,
                                  .frequency_penalty = (float)base->frequency_penalty,
                                  .repetition_penalty = (float)base->repetition_penalty};
    server->max_new_tokens = base->max_new_tokens;
    server->keep_special_tokens = base->keep_special_tokens;
    if (!lay_flags_over(server, flags, true, error)) return false;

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
