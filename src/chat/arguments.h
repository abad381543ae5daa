/* Writes the JSON arguments of a call whose markup has keys and bare values, as GLM's and Qwen's XML do. The
 * tool's schema gives each value its type. Private to the readers of calls. */
#pragma once

#include "base/json.h"
#include "chat/json_scan.h"

/* Set the first three, and zero the rest. */
typedef struct {
    const json_t *schema;
    bool shaped;       /* a grammar holds the call to the schema, so it has no slips to mend */
    bool python_words; /* True, False and None count even where the schema allows a string too */

    json_t *given;     /* an object with the keys so far */
    Buffer key;        /* of the value being written */
    unsigned types;    /* that it may have */
    bool is_string;    /* it is being streamed */
    Buffer raw, value; /* until then: as written, and as compact JSON */
    JsonScan scan;
    bool is_broken;   /* it is not JSON of an allowed type */
    bool holds_break; /* its last line break is not written yet, since it may be markup */
} Arguments;

/* `out` is the call's text, which starts as "{". The key is trimmed. */
void arguments_begin_value(Arguments *arguments, Buffer *out, const char *key, size_t size);
void arguments_add(Arguments *arguments, Buffer *out, const char *text, size_t size);
void arguments_end_value(Arguments *arguments, Buffer *out, bool drops_last_break);
void arguments_cut_value(Arguments *arguments, Buffer *out); /* writes it as far as it went */

/* Whether a grammar is still inside a value in JSON, so that a tag there is part of one of its strings. */
bool arguments_in_shaped_json(const Arguments *arguments);

/* Whether the schema declares this key, and the call has not given it yet. */
bool arguments_await(const Arguments *arguments, const char *key, size_t size);

void arguments_free(Arguments *arguments);
