/* The template language. The input is a template, which gets the variables of the recorded tests. */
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
    bool rendered = jinja_render(template, json_object_get(recorded, "variables"), &out, &error);
    CHECK(rendered || !out.size);
    buffer_free(&out);
    jinja_free(template);
    return 0;
}
