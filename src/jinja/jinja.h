/* The Jinja template language, as transformers sets it up: an immutable sandbox with trim_blocks,
 * lstrip_blocks, loop controls and its own tojson (docs/dev/templates.md). A compiled template never changes,
 * so any number of threads may render it at once. Time, memory and depth are bounded (run.h). */
#pragma once

#include "base/json.h"

typedef struct JinjaTemplate JinjaTemplate;

/* The source is copied. A message starts with the line, as in "line 3: ". */
JinjaTemplate *jinja_compile(const char *source, size_t size, Error *error);
void jinja_free(JinjaTemplate *template);

/* Appends the result, or nothing on failure. `variables` is an object, and is only read. The message is the
 * text given to raise_exception, or starts with the line. */
bool jinja_render(const JinjaTemplate *template, const json_t *variables, Buffer *out, Error *error);

/* How far a byte is trusted. The template's own text has TRUST_FULL, and a variable's string TRUST_NONE
 * unless it is listed. Bytes keep theirs when strings are cut, joined or replaced. A change of case gives the
 * least that the string had, and JSON or a printed list has none. */
typedef enum { TRUST_NONE, TRUST_SOME, TRUST_MORE, TRUST_FULL } Trust;

typedef struct {
    const json_t *string; /* that very value, anywhere in the variables */
    Trust trust;
} TrustedString;

/* The same, into an empty `out`. Returns the Trust of each byte of it, which the caller frees; or NULL on
 * failure. It reorders `trusted`. */
uint8_t *jinja_render_traced(const JinjaTemplate *template, const json_t *variables, TrustedString *trusted,
                             size_t trusted_count, Buffer *out, Error *error);

/* Whether a variable of this name can reach the template. */
bool jinja_reads(const JinjaTemplate *template, const char *name);

/* Whether the template appears to loop over `item.field` for an item of the variable `list`. It goes by
 * names alone, following assignments and macro arguments. */
bool jinja_loops_over_field(const JinjaTemplate *template, const char *list, const char *field);

/* The size of UTF-8 text without the white space at its end, as the `trim` filter sees it. */
size_t jinja_trimmed_size(const char *text, size_t size);
