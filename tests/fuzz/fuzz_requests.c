/* Request bodies as far as the text of their grammars, and then the writers of their replies. Three more
 * fields of the body give the "route", the tool "parser", and what the model "says".
 * NIBBLE_FUZZ_MODEL names a folder with a tokenizer and a chat template. */
#include "chat/template.h"
#include "fuzz.h"
#include "server/formats/messages.h"
#include "server/formats/responses.h"
#include "server/formats/tokenize.h"

enum { FORMATS = 4, MAX_TOP = 3, MOST_CHOICES = 4, MOST_EVENTS = 160 };

static const ServerOptions *open_server(void) {
    static const char *const names[] = {"m"};
    static ServerOptions server = {.max_len = 2048,
                                   .max_logprobs = MAX_TOP,
                                   .by_priority = true,
                                   .auto_tool_choice = true,
                                   .names = names,
                                   .name_count = 1,
                                   .eos_count = 1,
                                   .sampling = {.top_p = 1, .repetition_penalty = 1}};
    static int32_t eos;
    if (server.tokenizer) return &server;
    Error error;
    const char *folder = getenv("NIBBLE_FUZZ_MODEL");
    CHECK(folder && (server.tokenizer = tokenizer_open(folder, &error)));
    CHECK(server.chat_template = chat_template_open(&(ChatTemplateOptions){.folder = folder}, &error));
    server.vocab = tokenizer_size(server.tokenizer);
    eos = tokenizer_named_id(server.tokenizer, "eos_token");
    server.eos_tokens = &eos;
    server.thinking = thinking_markup_find("glm45", &error);
    return &server;
}

static void take(const Format *format, const Reply *reply, Choice *choice, Event event, Buffer *out) {
    static const TopLogprob top[MAX_TOP] = {{'a', -1}, {0xE2, -2}, {0, -3}};
    event.top = top;
    choice_take(choice, &event);
    if (!reply->request->stream || event.kind == EVENT_PROMPT_SCORE) return;
    format->write_delta(reply, choice, out);
    choice_mark_sent(choice);
}

/* Gives the events that the engine would. The id of a byte is its value. */
static void generate(const Format *format, const Reply *reply, Choice *choice, const char *says,
                     Buffer *out) {
    const TokenList *prompt = &choice->prompt->tokens;
    int prompt_top = request_prompt_top(reply->request);
    for (size_t i = 1; prompt_top != NO_LOGPROBS && i < prompt->count; i++)
        take(format, reply, choice,
             (Event){EVENT_PROMPT_SCORE, .score = {prompt->ids[i], -1, 1}, .top_count = prompt_top}, out);
    int count = MIN(choice->prompt->max_tokens, MOST_EVENTS);
    for (int i = 0; i < count && !choice->ending; i++) {
        int32_t token = says[i] ? (uint8_t)says[i] : reply->request->server->eos_tokens[0];
        take(format, reply, choice,
             (Event){EVENT_TOKEN, .score = {token, -1, 1}, .top_count = MAX(reply->request->logprobs, 0),
                     .last = !says[i] || i == count - 1, .reason = says[i] ? FINISH_LENGTH : FINISH_STOP,
                     .stop_token = says[i] ? -1 : token},
             out);
    }
    if (!choice->ending) take(format, reply, choice, (Event){EVENT_FINISH, .reason = FINISH_LENGTH}, out);
}

static void answer(const Format *format, const Request *request, const char *says, Buffer *out) {
    Choice choices[MOST_CHOICES];
    Reply reply = {request, "id", 0, choices, (int)request->prompt_count * request->samples};
    if (reply.choice_count > MOST_CHOICES) return;
    for (int i = 0; i < reply.choice_count; i++)
        choices[i] =
            (Choice){.request = request, .prompt = &request->prompts[i / request->samples], .index = i};
    for (int i = 0; i < reply.choice_count; i++) generate(format, &reply, &choices[i], says, out);
    if (request->stream)
        format->write_end(&reply, NULL, out);
    else
        format->write_reply(&reply, out);
    CHECK(request->stream ? is_utf8(out->data, out->size) : is_json(out));
    for (int i = 0; i < reply.choice_count; i++) choice_free(&choices[i]);
}

static void try_route(const ServerOptions *server, json_t *body, size_t route) {
    const Format *const formats[FORMATS] = {&completions_format, &chat_format, &messages_format,
                                            &responses_format};
    bool (*const answers[])(const ServerOptions *, const Fields *,
                            Buffer *) = {messages_count_tokens, tokenize_answer, detokenize_answer};
    route %= FORMATS + COUNT_OF(answers);
    const Format *format = route < FORMATS ? formats[route] : NULL;
    Refusal refusal = {0};
    Fields fields = {.object = body, .refusal = &refusal};
    Request request;
    Buffer out = {0};
    request_init(&request, server);
    bool ok = request_check_model(server, &fields) &&
              (format ? format->read(&request, &fields) : answers[route - FORMATS](server, &fields, &out));
    CHECK(ok ? !refusal.status : refusal.status / 100 == 4);
    const char *says = json_string_value(json_object_get(body, "says"));
    if (ok && format) answer(format, &request, says ? says : "", &out);
    if (!ok) refusal_write(&refusal, &out);
    if (!ok || !format) CHECK(is_json(&out));
    buffer_free(&out);
    request_free(&request);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const calls[] = {"glm47", "hermes", "llama3_json", "cohere_command3"};
    ServerOptions server = *open_server();
    Buffer text = {0};
    Refusal refusal = {0};
    buffer_append(&text, data, size);
    json_t *body = fields_parse(&text, NULL, &refusal);
    buffer_free(&text);
    if (!body) return 0;
    size_t parser = (size_t)json_integer_value(json_object_get(body, "parser")) % COUNT_OF(calls);
    server.calls = call_markup_find(calls[parser], &refusal.error);
    try_route(&server, body, (size_t)json_integer_value(json_object_get(body, "route")));
    json_decref(body);
    return 0;
}
