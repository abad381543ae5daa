/* Reads the typed fields of a request's JSON. Null counts as absent. A field that is absent gives the
 * fallback; so does one that is wrong, which also sets the refusal. */
#pragma once

#include "base/json.h"
#include "server/id_arrays.h"
#include "server/refusal.h"
#include "text/tokenizer.h"

typedef struct {
    json_t *object;   /* NULL has no fields */
    const char *path; /* of a nested object, for messages; NULL at the top */
    Refusal *refusal;
    IdArrays *prompt_ids; /* as fields_parse left them; or NULL */
} Fields;

/* Parses a body, which must be an object. The caller releases the result. With `prompt_ids`, a `prompt` of
 * token ids may go there instead. */
json_t *fields_parse(const Buffer *body, IdArrays *prompt_ids, Refusal *refusal);

static inline bool fields_ok(const Fields *fields) { return !fields->refusal->status; }

json_t *field_value(const Fields *fields, const char *name); /* of any type, or NULL */
bool field_bool(const Fields *fields, const char *name, bool fallback);
int64_t field_int(const Fields *fields, const char *name, int64_t min, int64_t max, int64_t fallback);
double field_number(const Fields *fields, const char *name, double min, double max, double fallback);
const char *field_string(const Fields *fields, const char *name); /* without NULs; or NULL */
Fields field_object(const Fields *fields, const char *name);

/* A string, NULs and all; or NULL. field_required_text also refuses its absence. */
json_t *field_text(const Fields *fields, const char *name);
json_t *field_required_text(const Fields *fields, const char *name);
bool field_is(const Fields *fields, const char *name, const char *word);

/* Refuses a field, with its whole path. Always false. */
bool field_mismatch(const Fields *fields, const char *name, const char *expected);

/* Appends `list`, which must be an array of ids below `vocab`. `name` is for the message. */
bool fields_read_tokens(const Fields *fields, const char *name, const json_t *list, int vocab,
                        TokenList *tokens);

/* Refuses any of the named fields that asks for something. `names` ends with NULL. */
void fields_refuse_unsupported(const Fields *fields, const char *const *names);
