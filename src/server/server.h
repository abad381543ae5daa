/* The HTTP server: vLLM's routes over one engine (docs/api.md).
 *
 * The thread that calls server_run owns the sockets and writes every reply. A few threads of the server's own
 * parse, render and tokenize requests. */
#pragma once

#include "engine/engine.h"
#include "text/tokenizer.h"

typedef struct ChatTemplate ChatTemplate;

/* A bound socket. Clients that connect before server_run wait in its queue. */
typedef struct Listener Listener;

typedef struct {
    const char *host; /* a name or an address, IPv4 or IPv6 */
    int port;         /* 0 takes any free one */
} ListenerOptions;

/* Call it before loading weights, so that a busy port is reported at once. */
Listener *listener_open(const ListenerOptions *options, Error *error);
const char *listener_url(const Listener *listener); /* "http://127.0.0.1:8000", with the real port */
void listener_close(Listener *listener);

/* Everything is borrowed until server_run returns. */
typedef struct {
    Engine *engine;
    int vocab;        /* Program.vocab */
    int max_len;      /* Limits.max_len */
    int max_logprobs; /* Limits.max_top */
    bool by_priority; /* EngineOptions.by_priority; without it a request's `priority` must be 0 */

    const Tokenizer *tokenizer; /* or NULL: prompts are then token ids and the text of replies is empty */
    const ChatTemplate *chat_template; /* or NULL: chat requests are then refused */
    bool exclude_tools_when_none;      /* tool_choice "none" keeps the tools out of the prompt */

    const char *model;        /* the folder or id as the user gave it: `root` in /v1/models */
    const char *const *names; /* at least one; requests may use any, and replies use the first */
    int name_count;

    /* For what a request leaves out; set every field. Requests without a seed derive theirs from it. */
    Sampling sampling;
    int max_new_tokens;        /* caps every request; 0 for no cap */
    const int32_t *eos_tokens; /* the primary one first; each below vocab */
    int eos_count;

    int stream_interval;      /* tokens in a streamed chunk; 0 means 1 */
    bool force_include_usage; /* streams end with usage, asked for or not */
    bool request_id_headers;  /* replies carry X-Request-Id */
    bool no_access_log;
} ServerOptions;

/* Logs "Listening on <url>" and serves until SIGINT or SIGTERM. Open requests then get an error, and it
 * returns once the engine has let go of their sequences. SIGPIPE is ignored from the call on.
 * False if it could not start. The caller closes the listener and the engine afterwards. */
bool server_run(Listener *listener, const ServerOptions *options, Error *error);
