#include "server/refusal.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/json.h"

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

static const char *type_of(int status) {
    switch (status) {
    case 401: return "AuthenticationError";
    case 404: return "NotFoundError";
    case 500: return "InternalServerError";
    case 503: return "ServiceUnavailableError";
    default: return "BadRequestError";
    }
}

void refusal_write(const Refusal *refusal, Buffer *out) {
    JsonWriter json = {.out = out};
    json_begin_object(&json, NULL);
    json_begin_object(&json, "error");
    json_write_string(&json, "message", refusal->error.message);
    json_write_string(&json, "type", type_of(refusal->status));
    json_write_string(&json, "param", *refusal->param ? refusal->param : NULL);
    json_write_int(&json, "code", refusal->status);
    json_end_object(&json);
    json_end_object(&json);
}
