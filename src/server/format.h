/* A wire format: how one route spells requests and replies. They are in formats/, and none touches a socket
 * or the engine. */
#pragma once

#include "server/choice.h"

/* A reply in the making. */
typedef struct {
    const Request *request;
    char *id;
    int64_t created; /* Unix time */
    Choice *choices; /* [request->prompt_count][request->samples] */
    int choice_count;
} Reply;

typedef struct {
    const char *id_prefix;
    bool takes_ids; /* `read` looks for its prompt in Fields.prompt_ids first */

    /* On a worker. `request` is initialised, and the model's name is checked. */
    bool (*read)(Request *request, const Fields *fields);

    /* On a worker, once every choice has ended: the body of a reply that is not streamed. */
    void (*write_reply)(const Reply *reply, Buffer *out);

    /* On the event thread, as server-sent events: what the choice has not sent yet; and the end of the
     * stream, after every choice has ended or because of `failure`. */
    void (*write_delta)(const Reply *reply, Choice *choice, Buffer *out);
    void (*write_end)(const Reply *reply, const Refusal *failure, Buffer *out);

    /* Optional: an event for a stream that has long been silent, where clients overlook comments; and a whole
     * stream that says the context is too short, where clients do not look for that in a 400. */
    void (*write_ping)(const Reply *reply, Buffer *out);
    void (*write_overflow)(const Request *request, const Refusal *refusal, Buffer *out);
} Format;

extern const Format completions_format, chat_format;
