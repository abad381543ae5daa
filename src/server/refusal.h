/* Why a request got no answer, in a form that each wire format can spell. */
#pragma once

#include "base/buffer.h"

typedef struct {
    int status;      /* of HTTP; 0 while nothing is wrong */
    char param[128]; /* the field at fault, or empty */
    Error error;
    struct {
        size_t prompt, output, context; /* in tokens */
    } overflow;                         /* zero unless the context is too short */
} Refusal;

/* The first refusal stands: later calls change nothing. So a reader can check a run of fields and look at
 * `status` once. `param` may be NULL. */
void refusal_set(Refusal *refusal, int status, const char *param, const char *format, ...) PRINTF_LIKE(4);

/* A 400 whose message starts with the field's name. */
void refusal_set_field(Refusal *refusal, const char *field, const char *format, ...) PRINTF_LIKE(3);

/* A 400 for a message that starts with a field's path and a colon, as those of src/chat do. */
void refusal_adopt(Refusal *refusal, const Error *error);

/* All are false, for `return refuse(...)`. */
#define refuse(...) (refusal_set(__VA_ARGS__), false)
#define refuse_field(...) (refusal_set_field(__VA_ARGS__), false)

/* The length of the message up to where it may quote a prompt, which only the client may see. */
size_t refusal_public_size(const Refusal *refusal);

/* Appends the body of an error reply. refusal_write gives vLLM's. */
typedef void RefusalWriter(const Refusal *refusal, Buffer *out);
void refusal_write(const Refusal *refusal, Buffer *out);

/* The same, but `code` takes the place of the status, unless it is NULL. */
void refusal_write_with_code(const Refusal *refusal, const char *code, Buffer *out);
