/* The three spellings of logprobs. Each writes one member, which is null unless the request asks for it. */
#pragma once

#include "server/choice.h"

/* `logprobs` of a completion, for the tokens not sent yet. Returns the text offset that follows them. */
size_t logprobs_write_completion(JsonWriter *json, const Choice *choice);

/* `logprobs` of a chat, for the tokens not sent yet. */
void logprobs_write_chat(JsonWriter *json, const Choice *choice);

/* `prompt_logprobs`, in either. */
void logprobs_write_prompt(JsonWriter *json, const Choice *choice);
