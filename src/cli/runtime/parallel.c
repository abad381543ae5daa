#include "cli/runtime/parallel.h"

#include <inttypes.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "cli/flags/api_keys.h"
#include "cli/runtime/device.h"
#include "ranks/processes.h"

static const char *const SHARED_FLAGS[] = {"enable-expert-parallel",
                                           "decode-context-parallel-size",
                                           "quantize-on-load",
                                           "quantize-activations",
                                           "kv-cache-dtype",
                                           "max-model-len",
                                           "max-num-seqs",
                                           "max-num-batched-tokens",
                                           "kernel",
                                           "imitate-shared-memory",
                                           "disable-custom-all-reduce",
                                           "all-reduce-memory",
                                           "enable-dbo",
                                           "dbo-prefill-token-threshold"};

static bool check_split_cache(const Flags *flags, int ranks, Error *error) {
    int size = (int)flags_int(flags, "decode-context-parallel-size");
    return size == 1 || (size == ranks && !(size & (size - 1))) ||
           error_set(
               error,
               "--decode-context-parallel-size is %d with --tensor-parallel-size %d, expected 1, or the "
               "same power of two for both; correct one of them",
               size, ranks);
}

bool parallel_place(Place *place, const Flags *flags, Error *error) {
    int ranks = (int)flags_int(flags, "tensor-parallel-size"), nodes = (int)flags_int(flags, "nnodes");
    int node = (int)flags_int(flags, "node-rank");
    if (ranks % nodes)
        return error_set(
            error,
            "--tensor-parallel-size is %d, expected a multiple of --nnodes %d: it counts the ranks of "
            "all machines",
            ranks, nodes);
    if (node >= nodes)
        return error_set(error, "--node-rank is %d, expected 0 to %d with --nnodes %d; correct one of them",
                         node, nodes - 1, nodes);
    if (node == 0 && flags_bool(flags, "headless"))
        return error_set(error,
                         "--headless is given with --node-rank 0, the machine that serves; leave it out "
                         "there, or give this machine its --node-rank");
    if (nodes > 1 && (flags_is(flags, "master-addr", "0.0.0.0") || flags_is(flags, "master-addr", "::")))
        return error_set(error,
                         "--master-addr is %s; give the address at which the others reach the machine "
                         "with --node-rank 0",
                         flags_text(flags, "master-addr"));
    if (flags_bool(flags, "disable-custom-all-reduce") && !flags_is(flags, "all-reduce-memory", "auto"))
        return error_set(error, "--all-reduce-memory is for the all-reduce that --disable-custom-all-reduce "
                                "turns off; leave one of them out");
    if (!check_split_cache(flags, ranks, error)) return false;
    const char *imitated = flags_text(flags, "imitate-ranks");
    if (imitated && ranks > 1) { /* the first rank's share runs alone */
        *place = (Place){.ranks = 1, .local_ranks = 1};
        return (strtol(imitated, NULL, 10) == ranks && nodes == 1) ||
               error_set(error,
                         "--imitate-ranks is %s, expected --tensor-parallel-size %d on one machine; correct "
                         "one of them",
                         imitated, ranks);
    }
    int local_ranks = ranks / nodes, local_rank = process_local_rank();
    if (local_rank < 0 || local_rank >= local_ranks)
        return error_set(error,
                         "NIBBLE_LOCAL_RANK is set, but only nibble may set it, for its ranks; unset it");
    *place = (Place){node * local_ranks + local_rank, ranks, local_rank, local_ranks};
    return true;
}

/* How many characters at the end of a word are a secret. */
static size_t secret_length(const char *word, const json_t *secrets) {
    const char *equals = strchr(word, '=');
    for (size_t i = 0; i < json_array_size(secrets); i++) {
        const char *secret = json_string_value(json_array_get(secrets, i));
        if (!*secret) continue;
        if (strcmp(word, secret) == 0 || (equals && strcmp(equals + 1, secret) == 0)) return strlen(secret);
    }
    return 0;
}

static void append_for_shell(Buffer *line, const char *word) {
    bool plain =
        *word &&
        !word[strspn(word, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+,-./:=@_")];
    if (!plain) buffer_putc(line, '\'');
    for (const char *at = word; *at; at++)
        if (*at == '\'')
            buffer_puts(line, "'\\''");
        else
            buffer_putc(line, *at);
    if (!plain) buffer_putc(line, '\'');
}

/* This process's own, fit for a log. */
static Buffer spell_command(const Flags *flags) {
    json_t *secrets = json_array();
    json_array_append(secrets, flags_json(flags, "hf-token"));
    if (flags_has(flags, "api-key")) {
        json_array_extend(secrets, flags_json(flags, "api-key"));
        json_array_append(secrets, flags_json(flags, "ssl-keyfile-password"));
    }
    Buffer line = {0};
    char **words = process_words();
    for (char **word = words; *word; word++) {
        size_t hidden = secret_length(*word, secrets);
        if (line.size) buffer_putc(&line, ' ');
        if (hidden)
            buffer_printf(&line, "%.*sSECRET", (int)(strlen(*word) - hidden), *word);
        else
            append_for_shell(&line, *word);
    }
    free(words);
    json_decref(secrets);
    return line;
}

bool parallel_check_devices(Place place, int devices, const Flags *flags, Error *error) {
    if (!devices || place.local_ranks <= devices) return true;
    int each = devices;
    while (place.ranks % each) each--;
    int nodes = place.ranks / each;
    Buffer command = spell_command(flags);
    for (int node = 0; node < nodes; node++)
        log_info("On machine %d: %s --nnodes %d --node-rank %d --master-addr %s%s", node,
                 buffer_text(&command), nodes, node,
                 flags_given(flags, "master-addr") ? flags_text(flags, "master-addr")
                                                   : "ADDRESS_OF_MACHINE_0",
                 node ? " --headless" : "");
    buffer_free(&command);
    return error_set(
        error,
        "--tensor-parallel-size %d needs %d GPUs on this machine, but it shows %d; lower the size, or "
        "run the commands above on %d such machines",
        place.ranks, place.local_ranks, devices, nodes);
}

Ranks *parallel_join(Place place, const Flags *flags) {
    json_t *given = api_keys(flags);
    int count = (int)json_array_size(given);
    const char **keys = xcalloc(count + 1, sizeof *keys);
    for (int i = 0; i < count; i++) keys[i] = json_string_value(json_array_get(given, i));
    if (!count && place.rank == 0 && place.local_ranks < place.ranks)
        log_warning("Without --api-key, anyone who reaches --master-port first can join as a rank, and see "
                    "every prompt");
    Ranks *ranks = ranks_join(
        &(RanksOptions){.place = place,
                        .master_address = flags_text(flags, "master-addr"),
                        .master_port = (int)flags_int(flags, "master-port"),
                        .keys = {keys, count},
                        .timeout_seconds = (double)flags_int(flags, "distributed-timeout-seconds")});
    free((void *)keys);
    json_decref(given);
    return ranks;
}

static json_t *spell_speculation(const Speculation *speculation) {
    const char *bound = speculation->varies_depth ? "up to " : "";
    if (!speculation->drafts) return json_string("none");
    if (speculation->mtp)
        return json_sprintf("mtp with %s%d tokens and %d head bits", bound, speculation->drafts,
                            speculation->head_bits);
    return json_sprintf("ngram with %s%d tokens and lookups of %d to %d", bound, speculation->drafts,
                        speculation->rules.ngram_min, speculation->rules.ngram_max);
}

json_t *parallel_settings(const Flags *flags, const Speculation *speculation, const Backend *backend,
                          const ModelInfo *info) {
    json_t *settings = json_pack("{ss ss}", "version", NIBBLE_VERSION, "device", backend->kind);
    json_object_set_new(settings, "checkpoint",
                        json_sprintf("%s %016" PRIx64, info->family, info->fingerprint));
    json_object_set_new(settings, "--speculative-config", spell_speculation(speculation));
    json_object_set_new(settings, "--batch-invariant", json_string(device_invariant(flags) ? "on" : "off"));
    for (size_t i = 0; i < COUNT_OF(SHARED_FLAGS); i++) {
        const json_t *value = flags_json(flags, SHARED_FLAGS[i]);
        char *name = xasprintf("--%s", SHARED_FLAGS[i]),
             *text = value ? json_dumps(value, JSON_ENCODE_ANY) : NULL;
        json_object_set_new(settings, name, json_string(text ? text : "unset"));
        free(name);
        free(text);
    }
    return settings;
}
