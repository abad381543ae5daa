/* What a client wants generated, whichever wire format brought it. A worker fills it in and checks it; after
 * that it does not change. */
#pragma once

#include "chat/parser.h"
#include "grammar/grammar.h"
#include "server/fields.h"
#include "server/server.h"

enum {
    MAX_SAMPLES = 128,  /* `n` */
    MAX_CHOICES = 2048, /* prompts times `n` */
    NO_LOGPROBS = -1,
    NO_MAX_TOKENS = -1,
};

typedef struct {
    TokenList tokens;
    Buffer text;    /* kept only if the reply shows it */
    int max_tokens; /* what may follow this prompt */
} Prompt;

/* The grammar of a constrained output (structured.h). Zeroed, there is none. */
typedef struct {
    char *text;
    const char *field; /* that asked for it */
    Grammar *grammar;
    TokenList unseen; /* tokens that would not show in the reply */
} Structure;

/* Other limits on the output's tokens (restriction.h). Zeroed, there are none. */
typedef struct {
    uint32_t *allowed;        /* a mask, or NULL for all */
    TokenList bad_words;      /* each followed by NO_TOKEN */
    TokenList thinking_close; /* forced once thinking has taken `thinking_budget` tokens; or empty */
    int thinking_budget;
} Restriction;

typedef enum { TOOL_CHOICE_NONE, TOOL_CHOICE_AUTO, TOOL_CHOICE_REQUIRED, TOOL_CHOICE_NAMED } ToolChoice;

/* Start from request_init. */
typedef struct {
    const ServerOptions *server;
    TokenCache *token_cache; /* or NULL */
    int api_key;             /* its place in the server's list, counting from 1; or 0 */

    Prompt *prompts;
    size_t prompt_count, prompt_capacity;
    bool add_special_tokens;
    int truncate_to; /* tokens of each prompt to keep; 0 keeps all, and -1 as many as fit */
    bool truncate_right;

    int samples; /* choices for each prompt */
    Sampling sampling;
    bool seeded; /* sampling.seed is the client's */
    TokenBias *biases;
    int bias_count;
    int priority;
    char *cache_salt;

    int max_tokens;         /* as asked, or NO_MAX_TOKENS; too many for the context is an error */
    int default_max_tokens; /* otherwise this many, or as many as fit */
    bool may_skip_output;   /* max_tokens may be 0, which only runs the prompt */
    int min_tokens;
    TokenList stop_tokens; /* with the end-of-sequence tokens, unless they are ignored */
    bool ignore_eos;
    json_t *stop_strings; /* an array, or NULL */
    bool include_stop, skip_special_tokens;

    /* Set by chat_request_read. `parsing.tools` is the request's own, and NULL with TOOL_CHOICE_NONE. */
    bool is_chat;
    ParserOptions parsing;
    ToolChoice tool_choice;
    const json_t *named_tool; /* TOOL_CHOICE_NAMED: one of parsing.tools */
    bool only_listed_tools;   /* `allowed_tools` narrowed parsing.tools, and the model may call no other */

    Structure structure;
    Restriction restriction;

    int logprobs, prompt_logprobs; /* alternatives for each token, or NO_LOGPROBS */
    bool echo;                     /* the reply starts with the prompt, and so do its logprobs */
    bool return_token_ids, tokens_as_ids, return_prompt_text;
    bool stream, stream_usage, usage_in_every_chunk;
    char *id;           /* the client's own, or NULL */
    json_t *remembered; /* what the wire format keeps of the body for its reply; or NULL */
} Request;

void request_init(Request *request, const ServerOptions *server);
void request_free(Request *request);

/* A 404 unless `model` is absent or one of the served names. */
bool request_check_model(const ServerOptions *server, const Fields *fields);

/* For the token cache and the prefix cache alike: see access_cache_salt. The caller frees it. */
char *request_cache_salt(const Request *request);

/* Alternatives wanted with each prompt token, by `echo` or by `prompt_logprobs`; or NO_LOGPROBS. */
int request_prompt_top(const Request *request);

/* Each adds a prompt, truncates it if asked to, and checks that it fits the context with its output. So
 * prompts come after all other fields. `name` is the field that holds the prompt. */
bool request_add_text(Request *request, const Fields *fields, const char *name, const char *text,
                      size_t size);
bool request_add_rendering(Request *request, const Fields *fields, const char *name,
                           const Rendering *rendering);
bool request_add_tokens(Request *request, const Fields *fields, const char *name, const json_t *list);
bool request_take_tokens(Request *request, const Fields *fields, const char *name,
                         TokenList *tokens); /* leaves them empty */
