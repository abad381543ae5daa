/* An HTTP client for the hub and for nibble's servers. libcurl and its dependencies take about 18 MB, so they
 * are opened only when needed. Open from one thread; any number may then make requests. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

enum { HTTP_UNAUTHORIZED = 401, HTTP_TOO_MANY_REQUESTS = 429 };

typedef struct Http Http;

typedef struct {
    long status;         /* 0 if no reply came */
    int64_t size;        /* X-Linked-Size, else Content-Length, else -1 */
    char etag[256];      /* X-Linked-Etag, else ETag, without quotes */
    int wait_seconds;    /* until a rate limit ends, by RateLimit or else Retry-After; 0 if neither says */
    char error_code[64]; /* X-Error-Code, such as "GatedRepo" */
} HttpReply;

/* Sees the body of a successful reply, piece by piece. False, with a message, ends the transfer. */
typedef bool HttpSink(void *context, const HttpReply *reply, const char *bytes, size_t size, Error *error);

/* `token` may be NULL. It goes to the host of each URL, and not to other hosts that this one redirects to. */
Http *http_open(const char *token, Error *error);
void http_close(Http *http);
bool http_forget_token(Http *http); /* false if it had none; not during a request */

/* Sends all requests through a Unix socket, whatever their URLs' hosts. `path` must outlive the client. */
void http_use_socket(Http *http, const char *path);

/* Both are false if the transfer fails or the status is 400 or more. Both follow redirects, but
 * http_head stops at one that gives the linked ETag and size: storage may accept only GET. */
bool http_head(const Http *http, const char *url, HttpReply *reply, Error *error);
bool http_get(const Http *http, const char *url, int64_t from_byte, HttpSink *sink, void *context,
              HttpReply *reply, Error *error);

/* Sends JSON and waits patiently, since a model may think for minutes. `sink` also sees a refusal's body. */
bool http_post(const Http *http, const char *url, const char *json, HttpSink *sink, void *context,
               HttpReply *reply, Error *error);

/* Whether a failure may pass, as opposed to a refusal. */
static inline bool http_is_transient(const HttpReply *reply) {
    return reply->status < 400 || reply->status == HTTP_TOO_MANY_REQUESTS || reply->status >= 500;
}

/* Percent-encodes all but unreserved characters and those of `keep`. The caller frees the result. */
char *http_escape(const char *text, const char *keep);
