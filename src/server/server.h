/* The HTTP server: vLLM's routes over one engine (docs/api.md).
 *
 * The thread that calls server_run owns the sockets and sends every reply. A few threads of the server's own
 * parse, render and tokenize requests, compile grammars, and write the replies that are not streamed. */
#pragma once

#include "base/json.h"
#include "chat/template.h"
#include "engine/engine.h"
#include "server/http/listener.h"
#include "text/tokenizer.h"

/* The lists are arrays of strings; NULL is empty. */
typedef struct {
    json_t *keys;                        /* any of them passes; with none, so does every request */
    json_t *origins, *methods, *headers; /* of CORS; "*" allows all. Without origins, access.h decides */
    bool allow_credentials;
    const char *root_path; /* a prefix that paths may have; or NULL */
} AccessOptions;

/* What request_log.h writes. */
typedef struct {
    bool requests, outputs, deltas;
    int64_t max_length; /* of each text, in characters or token ids */
} RequestLogOptions;

/* What the page tells of the model and its device. Bytes are one rank's. */
typedef struct {
    const char *family, *formats, *device;
    int ranks;
    size_t weight_bytes, scratch_bytes;
    size_t gpu_bytes; /* 0 on a CPU */
    int64_t cache_tokens;
    bool drafts_by_mtp;
} Deployment;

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
    bool trust_request_template;       /* a request may bring its own `chat_template` */
    const ThinkingMarkup *thinking;    /* --reasoning-parser, or NULL */
    const CallMarkup *calls;           /* --tool-call-parser, or NULL */
    bool auto_tool_choice;             /* needs `calls`; without it tool_choice "auto" is refused */

    const char *model;        /* the folder or id as the user gave it: `root` in /v1/models */
    const char *const *names; /* at least one; requests may use any, and replies use the first */
    int name_count;

    /* For what a request leaves out; set every field. Requests without a seed derive theirs from it. */
    Sampling sampling;
    bool keep_special_tokens;  /* the default of skip_special_tokens is false */
    int max_new_tokens;        /* caps every request; 0 for no cap */
    const int32_t *eos_tokens; /* the primary one first; each below vocab */
    int eos_count;

    bool compact_json;       /* the default of structured_outputs.disable_any_whitespace */
    bool constrain_thinking; /* a constraint on the text starts at the first token, not after thinking */
    int compile_seconds;     /* of processor time for a grammar, and of waiting for a compiler */

    int stream_interval;      /* tokens in a streamed chunk; 0 means 1 */
    bool force_include_usage; /* streams end with usage, asked for or not */
    bool request_id_headers;  /* replies carry X-Request-Id */
    bool no_access_log;
    const char *unlogged_paths; /* these two as in HttpServerOptions */
    int keep_alive_seconds;
    RequestLogOptions log;
    AccessOptions access;
    const json_t *tokenizer_info; /* the reply of /tokenizer_info; without it that route is a 404 */

    /* NULL, or what all requests are refused with, open ones too, once `alarm_fd` is readable. It does not
     * depend on the engine, whose thread may then be stuck. */
    const char *alarm;
    int alarm_fd;

    /* From these on, new requests get a 503; 0 for no limit. Tokens are of prompts without output so far. */
    int64_t max_sequences, max_queued_tokens;
    double grace_seconds; /* that SIGTERM leaves to open requests */
    int step_seconds; /* without a step while sequences wait, after which the device counts as hung; or 0 */

    Deployment deployment;
    double stats_seconds; /* between the log's lines on the load; 0 for none */

    /* Reported in /metrics and in those lines. The cache of tokens follows the KV cache's settings. */
    int page_tokens, page_count, drafts;
    bool varies_depth, no_prefix_cache;
    CacheType cache_type;
} ServerOptions;

/* Logs "Listening on <url>" and serves until a signal or a failure (docs/operating.md). It returns once the
 * engine has let go of all sequences, and ends the process if that takes too long. SIGPIPE is ignored from
 * the call on. False if it could not start, or the device failed. The caller closes the listener and the
 * engine afterwards. */
bool server_run(Listener *listener, const ServerOptions *options, Error *error);
