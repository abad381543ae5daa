#include "cli/serve/network.h"

#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "cli/flags/api_keys.h"

/* A key that no header could carry would lock every client out. */
static bool is_sendable(const char *key) {
    for (const char *at = key; *at; at++)
        if ((unsigned char)*at < ' ') return false;
    return *key && *key != ' ' && key[strlen(key) - 1] != ' ';
}

static bool read_keys(const Flags *flags, AccessOptions *access, Error *error) {
    access->keys = api_keys(flags);
    for (size_t i = 0; i < json_array_size(access->keys); i++)
        if (!is_sendable(json_string_value(json_array_get(access->keys, i))))
            return error_set(error,
                             "%s: a key cannot be empty, hold a line break, or start or end with a space",
                             flags_given(flags, "api-key") ? "--api-key" : "VLLM_API_KEY");
    return true;
}

/* vLLM takes one JSON list. A configuration file gives the words themselves. */
static bool read_list(const Flags *flags, const char *name, json_t **list, Error *error) {
    json_t *given = flags_json(flags, name);
    if (!given) return true;
    const char *first = json_string_value(json_array_get(given, 0));
    *list = json_array_size(given) == 1 && *first == '[' ? json_loads(first, 0, NULL) : json_incref(given);
    bool ok = *list != NULL;
    for (size_t i = 0; i < json_array_size(*list); i++) ok = ok && json_is_string(json_array_get(*list, i));
    return ok ||
           error_set(error, "--%s takes a JSON list of strings, as in '[\"*\"]', not '%s'", name, first);
}

static void read_access(const Flags *flags, AccessOptions *access, Faults *faults) {
    Error fault;
    access->allow_credentials = flags_bool(flags, "allow-credentials");
    access->root_path = flags_text(flags, "root-path");
    if (access->root_path && *access->root_path && *access->root_path != '/')
        error_format(faults_add(faults), "--root-path must start with a slash, as in /%s", access->root_path);
    if (!read_keys(flags, access, &fault)) *faults_add(faults) = fault;
    if (!read_list(flags, "allowed-origins", &access->origins, &fault)) *faults_add(faults) = fault;
    if (!read_list(flags, "allowed-methods", &access->methods, &fault)) *faults_add(faults) = fault;
    if (!read_list(flags, "allowed-headers", &access->headers, &fault)) *faults_add(faults) = fault;
}

static TlsOptions read_tls(const Flags *flags) {
    return (TlsOptions){.certificate = flags_text(flags, "ssl-certfile"),
                        .key = flags_text(flags, "ssl-keyfile"),
                        .key_password = flags_text(flags, "ssl-keyfile-password"),
                        .authorities = flags_text(flags, "ssl-ca-certs"),
                        .client_certificate = (ClientCertificate)flags_int(flags, "ssl-cert-reqs"),
                        .ciphers = flags_text(flags, "ssl-ciphers")};
}

void network_check(const Flags *flags, Faults *faults) {
    AccessOptions access = {0};
    read_access(flags, &access, faults);
    network_close(NULL, &access);
    TlsOptions tls = read_tls(flags);
    if (!tls.certificate &&
        (tls.key || tls.key_password || tls.authorities || tls.client_certificate || tls.ciphers))
        error_format(faults_add(faults), "the other --ssl flags need --ssl-certfile");
    if (tls.client_certificate && !tls.authorities)
        error_format(faults_add(faults),
                     "--ssl-cert-reqs needs --ssl-ca-certs, to check clients' certificates against");
}

Listener *network_open(const Flags *flags, AccessOptions *access, Error *error) {
    ListenerOptions options = {.host = flags_text(flags, "host"),
                               .port = (int)flags_int(flags, "port"),
                               .socket_path = flags_text(flags, "uds"),
                               .tls = read_tls(flags)};
    if (options.tls.authorities && !options.tls.client_certificate)
        log_warning("Clients' certificates are not checked against --ssl-ca-certs without --ssl-cert-reqs 2");
    Faults faults = {0};
    read_access(flags, access, &faults);
    if (faults.count) *error = faults.all[0];
    free(faults.all);
    Listener *listener = faults.count ? NULL : listener_open(&options, error);
    if (!listener)
        network_close(NULL, access);
    else if (!access->keys && !listener->is_local)
        log_warning("Listening beyond loopback without --api-key: anyone who can reach %s can use the model",
                    listener->url);
    return listener;
}

void network_close(Listener *listener, AccessOptions *access) {
    listener_close(listener);
    json_decref(access->keys);
    json_decref(access->origins);
    json_decref(access->methods);
    json_decref(access->headers);
}
