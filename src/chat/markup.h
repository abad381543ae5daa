/* How each model family marks its thinking and its tool calls: what --reasoning-parser and --tool-call-parser
 * name. The parser reads this markup, and grammars force it. All of it is constant. */
#pragma once

#include <stddef.h>

#include "base/error.h"

typedef struct {
    const char *name;
    const char *open, *close; /* "<think>", "</think>" */
    bool implied;             /* the model thinks first even if neither it nor the prompt writes `open` */
} ThinkingMarkup;

/* With `~` for the gap:
 *   CALLS_TAGGED  open NAME ~ {<arg_key>KEY</arg_key> ~ <arg_value>VALUE</arg_value> ~} close
 *                 A string VALUE is bare text, and any other is JSON.
 *   CALLS_XML     open ~ <function=NAME> ~ {<parameter=KEY> ~ VALUE ~ </parameter> ~} </function> ~ close
 *                 VALUE is as above.
 *   CALLS_JSON    open ~ {"name_key": "NAME", "arguments_key": {...}} ~ close
 *                 If `listed`, one pair of marks holds a JSON array of all the calls. */
typedef enum { CALLS_TAGGED, CALLS_XML, CALLS_JSON } CallStyle;

#define GLM_KEY_OPEN "<arg_key>"
#define GLM_KEY_CLOSE "</arg_key>"
#define GLM_VALUE_OPEN "<arg_value>"
#define GLM_VALUE_CLOSE "</arg_value>"

#define XML_NAME_OPEN "<function="
#define XML_NAME_CLOSE "</function>"
#define XML_KEY_OPEN "<parameter="
#define XML_VALUE_CLOSE "</parameter>"

typedef struct {
    const char *name;
    CallStyle style;
    const char *open, *close; /* `close` may be empty */
    const char *gap;          /* the white space that the model was taught there, and between calls */
    const char *name_key, *arguments_key;
    bool listed;
    bool bare; /* `open` is optional, and a call can only start the answer */

    /* Marks that the model puts around an answer in words; or NULL. */
    const char *text_open, *text_close;

    /* The family's own marks for a plan, which hold when no reasoning parser is named; or NULL. */
    const ThinkingMarkup *thinking;
} CallMarkup;

/* By its own name, or by another that vLLM has for the same marks. NULL for an unknown name; the message
 * lists the known ones. */
const ThinkingMarkup *thinking_markup_find(const char *name, Error *error);
const CallMarkup *call_markup_find(const char *name, Error *error);

/* For a model that was taught none. */
const CallMarkup *call_markup_default(void);

/* Whether any family has this mark for its thinking, its calls or its answer. */
bool markup_is_mark(const char *text, size_t size);

/* GLM's and Qwen's templates put these around a tool's result. */
#define RESULT_OPEN "<tool_response>"
#define RESULT_CLOSE "</tool_response>"
bool markup_is_result_tag(const char *text, size_t size);

bool markup_is_argument_tag(const char *text, size_t size); /* of CALLS_TAGGED */

/* Whether `mark`, which may be NULL, is exactly this text. */
bool markup_equals(const char *mark, const char *text, size_t size);

/* What a chat template's text teaches the model, or NULL. */
const ThinkingMarkup *thinking_markup_suggest(const char *template);
const CallMarkup *call_markup_suggest(const char *template);
