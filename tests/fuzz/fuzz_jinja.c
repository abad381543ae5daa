/* The template language. The input is a template, which gets the variables of the recorded tests. */
#include <stdlib.h>

#include "fuzz.h"
#include "jinja/jinja.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static json_t *recorded;
    Error error;
    if (!recorded) CHECK(recorded = json_read_file("tests/templates/recorded/language.json", &error));
    /* Templates come through JSON or json_read_source, which take only UTF-8. */
    JinjaTemplate *template = is_utf8(data, size) ? jinja_compile((const char *)data, size, &error) : NULL;
    if (!template) return 0;
    (void)jinja_loops_over_field(template, "messages", "content");
    Buffer out = {0};
    uint8_t *trust =
        jinja_render_traced(template, json_object_get(recorded, "variables"), NULL, 0, &out, &error);
    CHECK(trust || !out.size);
    for (size_t at = 0; at < out.size; at++) CHECK(trust[at] == TRUST_NONE || trust[at] == TRUST_FULL);
    free(trust);
    buffer_free(&out);
    jinja_free(template);
    return 0;
}
