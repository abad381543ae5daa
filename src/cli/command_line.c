/* What every sub-command does with its flags before it runs. */
#include <string.h>

#include "base/log.h"
#include "base/words.h"
#include "cli/client/own_server.h"
#include "cli/commands.h"
#include "cli/runtime/parallel.h"
#include "cli/serve/line_check.h"

/* Ranks and restarts run the same line again, in an environment where it has already taken effect. */
#define DEVICES_CHOSEN "NIBBLE_DEVICE_IDS"

static void set_log_level(const Flags *flags) {
    const char *level = flags_text(flags, "log-level");
    const char *nested = json_string_value(json_object_get(flags_json(flags, "logging-config"), "log_level"));
    if (nested && !flags_given(flags, "log-level")) level = nested;
    if (strcasecmp(level, "DEBUG") == 0) log_enable_debug();
    if (strcasecmp(level, "WARNING") == 0) log_raise_level(LOG_LEVEL_WARNING);
    if (strcasecmp(level, "ERROR") == 0 || strcasecmp(level, "CRITICAL") == 0)
        log_raise_level(LOG_LEVEL_ERROR);
}

/* Appends the device that `id` means: as in vLLM, a number counts among those that are visible already. */
static bool add_device(Buffer *devices, const char *id, Error *error) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES"), *device = id;
    bool is_number = *id && !id[strspn(id, "0123456789")];
    if (!is_number && strncmp(id, "GPU-", 4) != 0 && strncmp(id, "MIG-", 4) != 0)
        return error_set(error, "--device-ids takes GPUs' numbers or UUIDs, joined by commas, not '%s'", id);
    if (is_number && visible) {
        device = visible;
        for (long left = strtol(id, NULL, 10); left > 0 && *device; left--) {
            device += strcspn(device, ",");
            device += *device == ',';
        }
        if (!*device)
            return error_set(error,
                             "--device-ids counts from 0 within CUDA_VISIBLE_DEVICES, which is '%s' and has "
                             "no place %s; unset one of them",
                             visible, id);
    }
    char *name = xasprintf("%.*s", (int)strcspn(device, ","), device);
    bool ok = !is_listed(devices->data, ",", name) || error_set(error, "--device-ids names %s twice", id);
    buffer_printf(devices, "%s%s", devices->size ? "," : "", name);
    free(name);
    return ok;
}

static bool choose_devices(const Flags *flags, Error *error) {
    const char *ids = flags_text(flags, "device-ids");
    if (!ids || getenv(DEVICES_CHOSEN)) return true;
    Buffer devices = {0};
    char *copy = xstrdup(ids), *rest;
    bool ok = true;
    for (char *id = strtok_r(copy, ", ", &rest); ok && id; id = strtok_r(NULL, ", ", &rest))
        ok = add_device(&devices, id, error);
    ok = ok && (devices.size || error_set(error, "--device-ids is empty; name the GPUs, as in 2,3"));
    if (ok) {
        setenv("CUDA_VISIBLE_DEVICES", devices.data, 1);
        setenv(DEVICES_CHOSEN, ids, 1);
    }
    free(copy);
    buffer_free(&devices);
    return ok;
}

/* A script whose key went missing would otherwise open the server, or the ranks' port, to all. */
static bool check_key_variable(const Flags *flags, Error *error) {
    const char *key = getenv("VLLM_API_KEY");
    return !key || *key || (flags_has(flags, "api-key") && flags_given(flags, "api-key")) ||
           error_set(error,
                     "VLLM_API_KEY is set but empty; give it the key, or unset it to serve without one");
}

static void check_runtime(Command command, const Flags *flags, Faults *faults) {
    Error fault;
    Speculation speculation;
    Place place;
    if (!speculation_read(&speculation, flags, &fault)) *faults_add(faults) = fault;
    if (!parallel_place(&place, flags, &fault)) *faults_add(faults) = fault;
    if (!choose_devices(flags, &fault)) *faults_add(faults) = fault;
    bool uses_key =
        (command & COMMAND_SERVE && !(command & COMMAND_TARGETS)) || flags_int(flags, "nnodes") > 1;
    if (uses_key && !check_key_variable(flags, &fault)) *faults_add(faults) = fault;
}

static void log_idle(const Flags *flags) {
    flags_log_idle(flags);
    speculation_log_idle(flags);
    if (flags_is(flags, "distributed-executor-backend", "ray") && flags_int(flags, "nnodes") == 1 &&
        flags_int(flags, "tensor-parallel-size") > 1)
        log_warning(
            "nibble does not use Ray, so all ranks start on this machine. For several machines, run the "
            "line on each with --nnodes, --node-rank and --master-addr");
}

Flags *flags_parse(Command command, int count, const char *const *args, Error *error) {
    Faults faults = {0};
    Flags *flags = flags_read(command, count, args, &faults);
    bool opens_model = command & (COMMAND_SERVE | COMMAND_BENCH);
    if (opens_model) {
        set_log_level(flags);
        check_runtime(command, flags, &faults);
    }
    bool serves = command & COMMAND_TARGETS ? own_server_adapt(flags) : command & COMMAND_SERVE;
    if (serves)
        serve_check_line(flags, !(command & COMMAND_INSPECT) && !flags_given(flags, "dry-run"), &faults);
    if (command & COMMAND_PERPLEXITY && !faults.count && !flags_given(flags, "text"))
        error_format(faults_add(&faults), "no text: name a file with --text");
    if (faults.count == 0) {
        if (opens_model) log_idle(flags);
        return flags;
    }
    for (size_t i = 0; i + 1 < faults.count; i++) log_error("%s", faults.all[i].message);
    *error = faults.all[faults.count - 1];
    free(faults.all);
    flags_free(flags);
    return NULL;
}
