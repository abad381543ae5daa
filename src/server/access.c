#include "server/access.h"

#include <event2/http.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <string.h>

#include "base/memory.h"

static const char *item(const json_t *list, size_t index) {
    return json_string_value(json_array_get(list, index));
}

/* The key's place, counting from 1, or 0. Digests are compared, so that the time tells neither where a guess
 * goes wrong nor whether its length does. */
static int find_key(const json_t *keys, const char *guess) {
    if (!guess) return 0;
    unsigned char guessed[SHA256_DIGEST_LENGTH], wanted[SHA256_DIGEST_LENGTH];
    CHECK(SHA256((const unsigned char *)guess, strlen(guess), guessed));
    int found = 0;
    for (size_t i = 0; i < json_array_size(keys); i++) {
        CHECK(SHA256((const unsigned char *)item(keys, i), strlen(item(keys, i)), wanted));
        if (CRYPTO_memcmp(guessed, wanted, sizeof wanted) == 0) found = (int)i + 1;
    }
    return found;
}

static const char *bearer_token(const char *authorization) {
    static const char scheme[] = "Bearer ";
    if (!authorization || strncasecmp(authorization, scheme, strlen(scheme)) != 0) return NULL;
    const char *token = authorization + strlen(scheme);
    return token + strspn(token, " ");
}

bool access_check_key(const AccessOptions *access, Exchange *exchange, Refusal *refusal) {
    if (!json_array_size(access->keys)) return true;
    int key = find_key(access->keys, bearer_token(exchange_header(exchange, "Authorization")));
    if (!key) key = find_key(access->keys, exchange_header(exchange, "X-Api-Key"));
    exchange_set_key(exchange, key);
    if (key) return true;
    exchange_add_header(exchange, "WWW-Authenticate", "Bearer");
    return refuse(
        refusal, 401, NULL,
        "Unauthorized: send this server's API key as `Authorization: Bearer KEY` or `X-Api-Key: KEY`.");
}

/* Prefixes on disk outlive the list of keys, so a key counts by its value and not by its place. */
char *access_cache_salt(const AccessOptions *access, int key_place, const char *own_salt) {
    const char *key = key_place ? item(access->keys, key_place - 1) : "";
    return xasprintf("%zu:%s%s", strlen(key), key, own_salt ? own_salt : "");
}

static bool lists(const json_t *list, const char *word, size_t size) {
    for (size_t i = 0; i < json_array_size(list); i++)
        if (strlen(item(list, i)) == size && strncasecmp(item(list, i), word, size) == 0) return true;
    return false;
}

static bool allows(const json_t *list, const char *word, size_t size) {
    return lists(list, "*", 1) || lists(list, word, size);
}

/* Content-Type needs no listing: no JSON could be posted without it. */
static bool allows_headers(const json_t *list, const char *names) {
    static const char always[] = "content-type";
    while (*(names += strspn(names, ", \t"))) {
        size_t size = strcspn(names, ", \t");
        bool is_always = size == strlen(always) && strncasecmp(names, always, size) == 0;
        if (!is_always && !allows(list, names, size)) return false;
        names += size;
    }
    return true;
}

static void answer_preflight(const AccessOptions *access, Exchange *exchange, bool origin_allowed,
                             const char *method) {
    const char *headers = exchange_header(exchange, "Access-Control-Request-Headers");
    const char *lacking = !origin_allowed                                        ? "origins"
                          : !allows(access->methods, method, strlen(method))     ? "methods"
                          : headers && !allows_headers(access->headers, headers) ? "headers"
                                                                                 : NULL;
    if (lacking) {
        Refusal refusal = {0};
        refusal_set(&refusal, 400, NULL, "This cross-origin request is not within --allowed-%s.", lacking);
        exchange_refuse(exchange, &refusal);
        return;
    }
    exchange_add_header(exchange, "Access-Control-Allow-Methods", method);
    if (headers) exchange_add_header(exchange, "Access-Control-Allow-Headers", headers);
    exchange_add_header(exchange, "Access-Control-Max-Age", "600");
    exchange_reply(exchange, 200, &(Buffer){0});
}

/* A site can point its own name at 127.0.0.1, and its pages then have the server's origin (DNS rebinding).
 * They come straight to the server's port under a dotted name, where a proxy's pages have the proxy's port.
 */
static bool is_rebound(const Exchange *exchange, const struct evhttp_uri *page) {
    enum { HTTP_PORT = 80 };
    int port = evhttp_uri_get_port(page) < 0 ? HTTP_PORT : evhttp_uri_get_port(page);
    return strcasecmp(evhttp_uri_get_scheme(page), "https") != 0 && strchr(evhttp_uri_get_host(page), '.') &&
           port == exchange_loopback_port(exchange);
}

/* Whether the page is on loopback, or at the address that the request itself went to. */
static bool is_own_page(const Exchange *exchange, const char *origin) {
    const char *authority = strstr(origin, "://"), *target = exchange_header(exchange, "Host");
    struct evhttp_uri *page = authority ? evhttp_uri_parse(origin) : NULL;
    if (!page) return false;
    const char *host = evhttp_uri_get_scheme(page) ? evhttp_uri_get_host(page) : NULL;
    bool same_origin = target && strcasecmp(authority + strlen("://"), target) == 0;
    bool own = host && (is_loopback_host(host) || (same_origin && !is_rebound(exchange, page)));
    evhttp_uri_free(page);
    return own;
}

/* CORS alone would hide only the reply: a browser sends a plain POST without asking first. */
static void refuse_origin(Exchange *exchange, const char *origin) {
    Refusal refusal = {0};
    refusal_set(&refusal, 403, NULL,
                "This server has no API key, so it does not answer pages of %.200s. List that origin in "
                "--allowed-origins, or set --api-key.",
                origin);
    exchange_refuse(exchange, &refusal);
}

bool access_apply_cors(const AccessOptions *access, Exchange *exchange) {
    const char *origin = exchange_header(exchange, "Origin");
    if (!origin) return true;
    bool listed = allows(access->origins, origin, strlen(origin)),
         all_listed = lists(access->origins, "*", 1);
    if (!all_listed || access->allow_credentials) exchange_add_header(exchange, "Vary", "Origin");
    if (!listed && !json_array_size(access->keys) && !is_own_page(exchange, origin)) {
        refuse_origin(exchange, origin);
        return false;
    }
    bool allowed = listed || !access->origins;
    /* Browsers reject "*" on a request with credentials. */
    bool for_all = (all_listed || !access->origins) && !access->allow_credentials;
    if (allowed) exchange_add_header(exchange, "Access-Control-Allow-Origin", for_all ? "*" : origin);
    if (allowed && access->allow_credentials)
        exchange_add_header(exchange, "Access-Control-Allow-Credentials", "true");

    const char *method = exchange_header(exchange, "Access-Control-Request-Method");
    if (!method || strcmp(exchange_method(exchange), "OPTIONS") != 0) return true;
    answer_preflight(access, exchange, allowed, method);
    return false;
}
