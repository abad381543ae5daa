/* The Jinja template language, as transformers sets it up: an immutable sandbox with trim_blocks,
 * lstrip_blocks, loop controls and its own tojson (docs/templates.md). A compiled template never changes, so
 * any number of threads may render it at once. Time, memory and depth are bounded (run.h). */
#pragma once

#include "base/json.h"

typedef struct JinjaTemplate JinjaTemplate;

/* The source is copied. A message starts with the line, as in "line 3: ". */
JinjaTemplate *jinja_compile(const char *source, size_t size, Error *error);
void jinja_free(JinjaTemplate *template);

/* Appends the result, or nothing on failure. `variables` is an object, and is only read. The message is the
 * text given to raise_exception, or starts with the line. */
bool jinja_render(const JinjaTemplate *template, const json_t *variables, Buffer *out, Error *error);

/* Whether the template appears to loop over `item.field` for an item of the variable `list`. It goes by
 * names alone, following assignments and macro arguments. */
bool jinja_loops_over_field(const JinjaTemplate *template, const char *list, const char *field);

/* The size of UTF-8 text without the white space at its end, as the `trim` filter sees it. */
size_t jinja_trimmed_size(const char *text, size_t size);
