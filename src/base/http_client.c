#include "base/http_client.h"

#include <ctype.h>
#include <curl/curl.h>
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/memory.h"

enum { STALL_SECONDS = 30, POST_STALL_SECONDS = 600 };

#define CURL_FUNCTIONS(X)                                                                                    \
    X(global_init) X(easy_init) X(easy_setopt) X(easy_perform) X(easy_cleanup) X(easy_strerror)

struct Http {
#define DECLARE(name) __typeof__(curl_##name) *name;
    CURL_FUNCTIONS(DECLARE)
    struct curl_slist authorization; /* its data is NULL without a token */
    const char *certificates, *socket_path;
    long stall_seconds;
};

typedef struct {
    const char *json; /* the body of a POST */
    HttpReply *reply;
    bool linked_etag, linked_size, has_rate_limit;
    bool described; /* a HEAD has learned enough */
    HttpSink *sink;
    void *context;
    Error *error;
    bool sink_failed;
} Transfer;

Http *http_open(const char *token, Error *error) {
    /* Never closed: its TLS library leaves handlers to run at exit. */
    void *library = dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL);
    Http http = {0};
    bool found = library != NULL;
#define FIND(name) found = found && (http.name = dlsym(library, "curl_" #name));
    CURL_FUNCTIONS(FIND)
    if (!found || http.global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK) {
        error_format(error, "HTTP requests need libcurl (%s); install the libcurl4 package",
                     found ? "it failed to start" : dlerror());
        return NULL;
    }
    if (token) http.authorization.data = xasprintf("Authorization: Bearer %s", token);

    /* Python's HTTP clients read these, and libcurl does not. */
    static const char *const bundles[] = {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"};
    for (size_t i = 0; i < COUNT_OF(bundles) && !http.certificates; i++) {
        const char *path = getenv(bundles[i]);
        if (path && *path) http.certificates = path;
    }
    /* A libcurl that our package carries knows only where Debian keeps them. */
    static const char RED_HAT_BUNDLE[] = "/etc/pki/tls/certs/ca-bundle.crt";
    if (!http.certificates && access("/etc/ssl/certs/ca-certificates.crt", F_OK) != 0 &&
        access(RED_HAT_BUNDLE, F_OK) == 0)
        http.certificates = RED_HAT_BUNDLE;
    const char *timeout = getenv("HF_HUB_DOWNLOAD_TIMEOUT");
    long seconds = timeout ? strtol(timeout, NULL, 10) : 0;
    http.stall_seconds = seconds > 0 ? MIN(seconds, 86400) : STALL_SECONDS;
    return xmemdup(&http, sizeof http);
}

void http_close(Http *http) {
    if (http) free(http->authorization.data);
    free(http);
}

bool http_forget_token(Http *http) {
    bool had_one = http->authorization.data != NULL;
    free(http->authorization.data);
    http->authorization.data = NULL;
    return had_one;
}

void http_use_socket(Http *http, const char *path) { http->socket_path = path; }

static void copy_etag(HttpReply *reply, const char *value) {
    if (strncmp(value, "W/", 2) == 0) value += 2;
    if (*value == '"') value++;
    snprintf(reply->etag, sizeof reply->etag, "%.*s", (int)strcspn(value, "\""), value);
}

/* Seconds, or a date. */
static int read_wait(const char *text) {
    struct tm date = {0};
    long seconds =
        strptime(text, "%a, %d %b %Y %H:%M:%S", &date) ? timegm(&date) - time(NULL) : strtol(text, NULL, 10);
    return (int)MAX(MIN(seconds, INT_MAX), 0);
}

static void read_field(Transfer *transfer, const char *name, const char *value) {
    HttpReply *reply = transfer->reply;
    if (strcasecmp(name, "X-Linked-Etag") == 0) {
        copy_etag(reply, value);
        transfer->linked_etag = true;
    } else if (strcasecmp(name, "X-Linked-Size") == 0) {
        reply->size = strtoll(value, NULL, 10);
        transfer->linked_size = true;
    } else if (strcasecmp(name, "ETag") == 0 && !transfer->linked_etag) {
        copy_etag(reply, value);
    } else if (strcasecmp(name, "Content-Length") == 0 && !transfer->linked_size) {
        reply->size = strtoll(value, NULL, 10);
    } else if (strcasecmp(name, "RateLimit") == 0) { /* such as "api";r=0;t=55 */
        const char *reset = strstr(value, ";t=") ? strstr(value, ";t=") : strstr(value, " t=");
        if (reset) reply->wait_seconds = read_wait(reset + strlen(";t="));
        transfer->has_rate_limit = reset != NULL;
    } else if (strcasecmp(name, "Retry-After") == 0 && !transfer->has_rate_limit) {
        reply->wait_seconds = read_wait(value);
    } else if (strcasecmp(name, "X-Error-Code") == 0) {
        snprintf(reply->error_code, sizeof reply->error_code, "%s", value);
    }
}

static size_t on_header(char *bytes, size_t one, size_t size, void *context) {
    Transfer *transfer = context;
    char *line = xasprintf("%.*s", (int)(one * size), bytes);
    line[strcspn(line, "\r\n")] = '\0';
    char *colon = strchr(line, ':');
    if (strncmp(line, "HTTP/", 5) == 0) { /* each redirect starts a new reply */
        *transfer->reply = (HttpReply){.status = strtol(line + strcspn(line, " "), NULL, 10), .size = -1};
        transfer->linked_etag = transfer->linked_size = transfer->has_rate_limit = false;
    } else if (colon) {
        *colon = '\0';
        read_field(transfer, line, colon + 1 + strspn(colon + 1, " \t"));
    } else if (!transfer->sink) { /* the end of the header */
        transfer->described = transfer->linked_etag && transfer->linked_size;
    }
    free(line);
    return transfer->described ? 0 : size;
}

static size_t on_body(char *bytes, size_t one, size_t size, void *context) {
    Transfer *transfer = context;
    if (transfer->reply->status >= 300 && !transfer->json) return size;
    transfer->sink_failed =
        !transfer->sink(transfer->context, transfer->reply, bytes, one * size, transfer->error);
    return transfer->sink_failed ? 0 : size;
}

static bool perform(const Http *http, const char *url, int64_t from_byte, Transfer *transfer) {
    *transfer->reply = (HttpReply){.size = -1};
    char detail[CURL_ERROR_SIZE] = "", range[32];
    snprintf(range, sizeof range, "%lld-", (long long)from_byte);
    CURL *curl = http->easy_init();
    CHECK(curl);
    http->easy_setopt(curl, CURLOPT_URL, url);
    http->easy_setopt(curl, CURLOPT_USERAGENT, "nibble/" NIBBLE_VERSION);
    http->easy_setopt(curl, CURLOPT_ERRORBUFFER, detail);
    http->easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    http->easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, http->stall_seconds);
    http->easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, http->stall_seconds);
    http->easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    http->easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L * 1024);
    http->easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    http->easy_setopt(curl, CURLOPT_HEADERDATA, transfer);
    http->easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    http->easy_setopt(curl, CURLOPT_WRITEDATA, transfer);
    http->easy_setopt(curl, CURLOPT_NOBODY, (long)!transfer->sink);
    http->easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    http->easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
    if (from_byte > 0) http->easy_setopt(curl, CURLOPT_RANGE, range);
    if (http->authorization.data) http->easy_setopt(curl, CURLOPT_HTTPHEADER, &http->authorization);
    if (http->socket_path) http->easy_setopt(curl, CURLOPT_UNIX_SOCKET_PATH, http->socket_path);
    if (http->certificates) http->easy_setopt(curl, CURLOPT_CAINFO, http->certificates);
    struct curl_slist type = {"Content-Type: application/json", NULL}, no_wait = {"Expect:", &type};
    if (transfer->json) {
        if (http->authorization.data) type.next = (struct curl_slist *)&http->authorization;
        http->easy_setopt(curl, CURLOPT_HTTPHEADER, &no_wait);
        http->easy_setopt(curl, CURLOPT_POSTFIELDS, transfer->json);
        http->easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 0L);
        http->easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)POST_STALL_SECONDS);
    }
    CURLcode code = http->easy_perform(curl);
    http->easy_cleanup(curl);

    if (transfer->sink_failed) return false;
    if (code != CURLE_OK && !transfer->described) {
        transfer->reply->status = 0; /* a proxy's refusal is not the hub's */
        return error_set(transfer->error, "%s", *detail ? detail : http->easy_strerror(code));
    }
    return transfer->reply->status < 400 ||
           error_set(transfer->error, "HTTP status %ld", transfer->reply->status);
}

bool http_head(const Http *http, const char *url, HttpReply *reply, Error *error) {
    return perform(http, url, 0, &(Transfer){.reply = reply, .error = error});
}

bool http_get(const Http *http, const char *url, int64_t from_byte, HttpSink *sink, void *context,
              HttpReply *reply, Error *error) {
    Transfer transfer = {.reply = reply, .sink = sink, .context = context, .error = error};
    return perform(http, url, from_byte, &transfer);
}

bool http_post(const Http *http, const char *url, const char *json, HttpSink *sink, void *context,
               HttpReply *reply, Error *error) {
    Transfer transfer = {.json = json, .reply = reply, .sink = sink, .context = context, .error = error};
    return perform(http, url, 0, &transfer);
}

char *http_escape(const char *text, const char *keep) {
    Buffer out = {0};
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (isalnum(*at) || strchr("-._~", *at) || strchr(keep, *at))
            buffer_putc(&out, (char)*at);
        else
            buffer_printf(&out, "%%%02X", *at);
    }
    return buffer_take(&out);
}
