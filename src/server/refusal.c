#include "server/refusal.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"

void refusal_set(Refusal *refusal, int status, const char *param, const char *format, ...) {
    if (refusal->status) return;
    refusal->status = status;
    snprintf(refusal->param, sizeof refusal->param, "%s", param ? param : "");
    va_list args;
    va_start(args, format);
    vsnprintf(refusal->error.message, sizeof refusal->error.message, format, args);
    va_end(args);
}

void refusal_set_field(Refusal *refusal, const char *field, const char *format, ...) {
    Error cause;
    va_list args;
    va_start(args, format);
    vsnprintf(cause.message, sizeof cause.message, format, args);
    va_end(args);
    refusal_set(refusal, 400, field, "%s: %s", field, cause.message);
}

void refusal_adopt(Refusal *refusal, const Error *error) {
    char param[sizeof refusal->param];
    snprintf(param, sizeof param, "%.*s", (int)strcspn(error->message, ":"), error->message);
    refusal_set(refusal, 400, param, "%s", error->message);
}

/* The JSON parser shows the bytes at a fault, and a template can put any message into its exception. Other
 * refusals quote only names, such as those of a field, a role or a tool. */
size_t refusal_public_size(const Refusal *refusal) {
    static const char template_failure[] = "the chat template failed";
    const char *message = refusal->error.message;
    const char *near = strstr(message, " near '"), *failure = strstr(message, template_failure);
    size_t size = near ? (size_t)(near - message) : strlen(message);
    return failure ? MIN(size, (size_t)(failure - message) + strlen(template_failure)) : size;
}

static const char *type_of(int status) {
    switch (status) {
    case 401: return "AuthenticationError";
    case 404: return "NotFoundError";
    case 500: return "InternalServerError";
    case 503: return "ServiceUnavailableError";
    default: return "BadRequestError";
    }
}

void refusal_write_with_code(const Refusal *refusal, const char *code, Buffer *out) {
    JsonWriter json = {.out = out};
    json_begin_object(&json, NULL);
    json_begin_object(&json, "error");
    json_write_string(&json, "message", refusal->error.message);
    json_write_string(&json, "type", type_of(refusal->status));
    json_write_string(&json, "param", *refusal->param ? refusal->param : NULL);
    if (code)
        json_write_string(&json, "code", code);
    else
        json_write_int(&json, "code", refusal->status);
    json_end_object(&json);
    json_end_object(&json);
}

void refusal_write(const Refusal *refusal, Buffer *out) { refusal_write_with_code(refusal, NULL, out); }
