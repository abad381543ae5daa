#include "server/access.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <string.h>

static const char *item(const json_t *list, size_t index) {
    return json_string_value(json_array_get(list, index));
}

/* Digests are compared, so that the time tells neither where a guess goes wrong nor whether its length does.
 */
static bool is_key(const json_t *keys, const char *guess) {
    if (!guess) return false;
    unsigned char guessed[SHA256_DIGEST_LENGTH], wanted[SHA256_DIGEST_LENGTH];
    CHECK(SHA256((const unsigned char *)guess, strlen(guess), guessed));
    bool found = false;
    for (size_t i = 0; i < json_array_size(keys); i++) {
        CHECK(SHA256((const unsigned char *)item(keys, i), strlen(item(keys, i)), wanted));
        found |= CRYPTO_memcmp(guessed, wanted, sizeof wanted) == 0;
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
    if (!json_array_size(access->keys) ||
        is_key(access->keys, bearer_token(exchange_header(exchange, "Authorization"))) ||
        is_key(access->keys, exchange_header(exchange, "X-Api-Key")))
        return true;
    exchange_add_header(exchange, "WWW-Authenticate", "Bearer");
    return refuse(
        refusal, 401, NULL,
        "Unauthorized: send this server's API key as `Authorization: Bearer KEY` or `X-Api-Key: KEY`.");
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

bool access_apply_cors(const AccessOptions *access, Exchange *exchange) {
    const char *origin = exchange_header(exchange, "Origin");
    if (!origin) return true;
    bool allowed = allows(access->origins, origin, strlen(origin));
    /* Browsers reject "*" on a request with credentials. */
    bool for_all = lists(access->origins, "*", 1) && !access->allow_credentials;
    if (allowed) exchange_add_header(exchange, "Access-Control-Allow-Origin", for_all ? "*" : origin);
    if (allowed && access->allow_credentials)
        exchange_add_header(exchange, "Access-Control-Allow-Credentials", "true");
    if (!for_all) exchange_add_header(exchange, "Vary", "Origin");

    const char *method = exchange_header(exchange, "Access-Control-Request-Method");
    if (!method || strcmp(exchange_method(exchange), "OPTIONS") != 0) return true;
    answer_preflight(access, exchange, allowed, method);
    return false;
}
