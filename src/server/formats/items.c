#include "server/formats/items.h"

#include <stdio.h>
#include <string.h>

static void spell_path(const Fields *fields, const char *name, char *path, size_t size) {
    snprintf(path, size, "%.80s%s%.20s", fields->path ? fields->path : "", fields->path ? "." : "", name);
}

bool field_mismatch(const Fields *fields, const char *name, const char *expected) {
    char path[sizeof fields->refusal->param];
    spell_path(fields, name, path, sizeof path);
    const json_t *found = json_object_get(fields->object, name);
    if (json_is_string(found))
        return refuse_field(fields->refusal, path, "expected %s, found \"%.40s\"", expected,
                            json_string_value(found));
    return refuse_field(fields->refusal, path, "expected %s, found %s", expected, json_type_name(found));
}

Items items_of(const Fields *fields, const char *name) {
    Items items = {.item.refusal = fields->refusal, .list = field_value(fields, name)};
    if (items.list && !json_is_array(items.list)) field_mismatch(fields, name, "an array");
    spell_path(fields, name, items.path, sizeof items.path);
    items.stem = strlen(items.path);
    return items;
}

bool items_next(Items *items) {
    if (!fields_ok(&items->item) || items->next >= json_array_size(items->list)) return false;
    snprintf(items->path + items->stem, sizeof items->path - items->stem, "[%zu]", items->next);
    items->item.path = items->path;
    items->item.object = json_array_get(items->list, items->next++);
    return json_is_object(items->item.object) ||
           refuse_field(items->item.refusal, items->path, "expected an object, found %s",
                        json_type_name(items->item.object));
}

json_t *field_required_text(const Fields *fields, const char *name) {
    json_t *value = field_value(fields, name);
    if (json_is_string(value)) return value;
    field_mismatch(fields, name, "a string");
    return NULL;
}

json_t *field_text(const Fields *fields, const char *name) {
    return field_value(fields, name) ? field_required_text(fields, name) : NULL;
}

bool field_is(const Fields *fields, const char *name, const char *word) {
    const char *text = json_string_value(field_value(fields, name));
    return text && strcmp(text, word) == 0;
}
