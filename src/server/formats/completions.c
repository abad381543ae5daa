/* POST /v1/completions */
#include "server/constraints/structured.h"
#include "server/formats/logprobs.h"
#include "server/formats/openai.h"

enum { DEFAULT_MAX_TOKENS = 16 };

static const char object[] = "text_completion";

static bool read_prompt(Request *request, const Fields *fields, const json_t *prompt) {
    if (json_is_array(prompt)) return request_add_tokens(request, fields, "prompt", prompt);
    if (json_is_string(prompt))
        return request_add_text(request, fields, "prompt", json_string_value(prompt),
                                json_string_length(prompt));
    return refuse_field(fields->refusal, "prompt",
                        "expected a string, an array of token ids or an array of either, found %s",
                        json_type_name(prompt));
}

static bool read_prompts(Request *request, const Fields *fields) {
    const json_t *prompt = field_value(fields, "prompt"), *first = json_array_get(prompt, 0);
    IdArrays *ids = fields->prompt_ids;
    bool has_ids = ids && ids->count;
    if (!has_ids && (!first || json_is_number(first))) return read_prompt(request, fields, prompt);
    size_t count = has_ids ? ids->count : json_array_size(prompt);
    if (count * request->samples > MAX_CHOICES)
        return refuse_field(fields->refusal, "prompt",
                            "%zu prompts with n = %d make more than %d choices; split the request", count,
                            request->samples, MAX_CHOICES);
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = has_ids ? request_take_tokens(request, fields, "prompt", &ids->lists[i])
                     : read_prompt(request, fields, json_array_get(prompt, i));
    return ok;
}

static bool read_request(Request *request, const Fields *fields) {
    static const char *const unsupported[] = {"suffix", "prompt_embeds", NULL};
    fields_refuse_unsupported(fields, unsupported);
    request->add_special_tokens = true;
    request->echo = field_bool(fields, "echo", false);
    request->logprobs = openai_read_top(request, fields, "logprobs", NO_LOGPROBS);
    /* The one place where null differs from absent: it lifts the default. */
    if (!json_object_get(fields->object, "max_tokens")) request->default_max_tokens = DEFAULT_MAX_TOKENS;
    openai_read_fields(request, fields);
    return fields_ok(fields) && read_prompts(request, fields) && structured_read(request, fields);
}

/* Writes what the choice has not sent yet, and returns the text offset that follows it. */
static size_t write_choice(JsonWriter *json, const Choice *choice) {
    Buffer text = {0};
    if (choice->request->echo && !choice->sent.anything)
        buffer_append(&text, choice->prompt->text.data, choice->prompt->text.size);
    buffer_append(&text, buffer_text(&choice->text) + choice->sent.text_bytes,
                  choice->text.size - choice->sent.text_bytes);
    json_write_text(json, "text", text.data, text.size);
    buffer_free(&text);
    size_t offset = logprobs_write_completion(json, choice);
    openai_write_outcome(json, choice);
    if (!choice->sent.anything) openai_write_prompt_ids(json, choice);
    return offset;
}

static void write_reply(const Reply *reply, Buffer *out) {
    JsonWriter json = {.out = out};
    openai_begin_reply(&json, reply, object);
    json_begin_array(&json, "choices");
    for (int i = 0; i < reply->choice_count; i++) {
        json_begin_object(&json, NULL);
        json_write_int(&json, "index", i);
        write_choice(&json, &reply->choices[i]);
        logprobs_write_prompt(&json, &reply->choices[i]);
        json_end_object(&json);
    }
    json_end_array(&json);
    openai_write_usage(&json, reply);
    json_write_null(&json, "system_fingerprint");
    json_end_object(&json);
}

static void write_delta(const Reply *reply, Choice *choice, Buffer *out) {
    JsonWriter json = {.out = out};
    openai_begin_chunk(&json, reply, choice, object);
    choice->sent.characters = write_choice(&json, choice);
    json_end_object(&json);
    json_end_array(&json);
    openai_end_chunk(&json, choice);
}

static void write_end(const Reply *reply, const Refusal *failure, Buffer *out) {
    openai_write_end(reply, failure, object, out);
}

const Format completions_format = {.id_prefix = "cmpl-",
                                   .takes_ids = true,
                                   .read = read_request,
                                   .write_reply = write_reply,
                                   .write_delta = write_delta,
                                   .write_end = write_end};
