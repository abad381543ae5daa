#include "server/formats/items.h"

#include <stdio.h>
#include <string.h>

static void spell_path(const Fields *fields, const char *name, char *path, size_t size) {
    snprintf(path, size, "%.80s%s%.20s", fields->path ? fields->path : "", fields->path ? "." : "", name);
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
