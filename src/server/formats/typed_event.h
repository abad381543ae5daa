/* A server-sent event whose type is given both in an `event:` line and in its JSON object. */
#pragma once

#include "base/json.h"

/* The writer is inside the object. */
static inline JsonWriter typed_event_begin(Buffer *out, const char *type) {
    buffer_printf(out, "event: %s\ndata: ", type);
    JsonWriter json = {.out = out};
    json_begin_object(&json, NULL);
    json_write_string(&json, "type", type);
    return json;
}

static inline void typed_event_end(JsonWriter *json) {
    json_end_object(json);
    buffer_puts(json->out, "\n\n");
}
