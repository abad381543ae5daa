#include "cli/client/target.h"

#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/words.h"
#include "cli/client/own_server.h"
#include "cli/flags/flag_table.h"

static const char *name_of(const Flags *flags, Target target) {
    return flags_text(flags, target == TARGET_MAIN ? "model" : "reference");
}

static bool is_url(const char *name) { return fnmatch("http?(s)://*", name, FNM_EXTMATCH) == 0; }

/* No Hugging Face id has a colon, but a folder may. */
static bool is_address(const char *name) {
    return fnmatch("+([!/]):+([0-9])?(/*)", name, FNM_EXTMATCH) == 0 && access(name, F_OK) != 0;
}

bool target_is_running(const Flags *flags, Target target) {
    return is_url(name_of(flags, target)) || is_address(name_of(flags, target));
}

static const char *main_key(const Flags *flags) {
    const char *key = json_string_value(json_array_get(flags_json(flags, "api-key"), 0));
    return key ? key : getenv("OPENAI_API_KEY");
}

bool target_open(Client *client, const Flags *flags, Target target, Error *error) {
    bool is_reference = target == TARGET_REFERENCE;
    if (!target_is_running(flags, target)) return own_server_start(client, flags, is_reference, error);
    const char *name = name_of(flags, target);
    char *url = xasprintf("%s%s", is_url(name) ? "" : "http://", name);
    const char *model = flags_text(flags, is_reference ? "reference-model-name" : "model-name");
    /* The reference may be somebody else's server, so it never gets the main one's key. */
    const char *key = is_reference ? flags_text(flags, "reference-api-key") : main_key(flags);
    bool ok = client_open(client, url, model, key, error);
    free(url);
    if (is_reference) client->key_flag = "--reference-api-key";
    return ok && client_find_model(client, error);
}

void target_close(Client *client) {
    if (client->is_own_server) own_server_stop();
    client_close(client);
    *client = (Client){0};
}

void target_warn_of_server_flags(const Flags *flags) {
    FOR_EACH_FLAG(COMMAND_SERVE, group, flag) {
        if (flags_given(flags, flag->name) &&
            !is_listed("model|config|api-key|default-chat-template-kwargs", "|", flag->name))
            log_warning("--%s has no effect on a server that is already running", flag->name);
    }
}
