/* The keys that guard the HTTP port and the ranks' port. */
#pragma once

#include "cli/flags/flags.h"

/* Those of --api-key, or else VLLM_API_KEY, as a new reference to a list; NULL if there is none. */
static inline json_t *api_keys(const Flags *flags) {
    if (flags_has(flags, "api-key") && flags_given(flags, "api-key"))
        return json_incref(flags_json(flags, "api-key"));
    const char *variable = getenv("VLLM_API_KEY");
    return variable && *variable ? json_pack("[o]", json_string_nocheck(variable)) : NULL;
}
