/* A Chat Completions body, built from that of another wire format. So all formats share one reader, and one
 * conversation gives one prompt whichever of them brought it. On a worker.
 *
 * Strings are passed as JSON values, which are shared rather than copied and may hold NULs. NULL is skipped.
 */
#pragma once

#include "server/request.h"

typedef struct {
    json_t *body;
    json_t *messages; /* the body's */
    Refusal *refusal;
} Translation;

/* Starts with those fields of `source` that are spelled alike everywhere, such as `temperature`. */
Translation translation_begin(const Fields *source);
void translation_free(Translation *translation);

/* Sets a field of the body, taking the reference to `value`. */
void translation_set(Translation *translation, const char *name, json_t *value);
void translation_add_tool(Translation *translation, json_t *name, json_t *description, json_t *parameters,
                          bool strict);
void translation_add_custom_tool(Translation *translation, json_t *name, json_t *description,
                                 json_t *grammar);
void translation_name_tool(Translation *translation, json_t *name); /* as the tool_choice */
void translation_set_schema(Translation *translation, json_t *schema);

/* These return a message of the body. The other formats spread an assistant's turn over several items, which
 * templates need as one: translation_assistant extends the last message where it can. */
json_t *translation_add_message(Translation *translation, const char *role);
json_t *translation_add_result(Translation *translation, json_t *call_id);
json_t *translation_assistant(Translation *translation);

void translation_add_reasoning(Translation *translation, json_t *text);
void translation_add_call(Translation *translation, json_t *id, json_t *name, json_t *arguments);
void translation_add_text(json_t *message, json_t *text);

/* Tells the model of a part that it cannot read, such as an image. Refusing would end an agent's session,
 * since the part comes again with every later turn. */
void translation_add_placeholder(json_t *message, const char *type);

/* Ends the building. Call it once; translation_read does. */
Fields translation_finish(Translation *translation);

/* A field of the body, and what the client called it. */
typedef struct {
    const char *translated, *original;
} Renaming;

/* Reads the body as a chat request, unless there is a refusal already. `names` ends with a zeroed entry. */
bool translation_read(Translation *translation, Request *request, const Renaming *names);
