/* What OpenAI's two formats, Completions and Chat Completions, have in common. */
#pragma once

#include "server/format.h"

/* Reads the fields that mean the same in both. The format sets its own defaults first. */
void openai_read_fields(Request *request, const Fields *fields);

/* A count of logprob alternatives, within --max-logprobs. -1 asks for the whole vocabulary. */
int openai_read_top(const Request *request, const Fields *fields, const char *name, int fallback);

/* Opens a reply's object and writes its id, `object`, time and model. */
void openai_begin_reply(JsonWriter *json, const Reply *reply, const char *object);
void openai_write_usage(JsonWriter *json, const Reply *reply);

/* The same as an event, left open after the index of its one choice. The format closes that choice and the
 * array around it before it ends the chunk. */
void openai_begin_chunk(JsonWriter *json, const Reply *reply, const Choice *choice, const char *object);
void openai_end_chunk(JsonWriter *json, const Choice *choice);

/* A choice's finish_reason, stop_reason and the token_ids that it has not sent yet. */
void openai_write_outcome(JsonWriter *json, const Choice *choice);

/* Null unless the request has return_token_ids. */
void openai_write_prompt_ids(JsonWriter *json, const Choice *choice);

void openai_write_end(const Reply *reply, const Refusal *failure, const char *object, Buffer *out);
