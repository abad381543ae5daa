/* Reads nested lists of typed objects. */
#pragma once

#include "server/fields.h"

/* Walks over the objects of a list, giving each a path for messages. Anything else in it is refused:
 *
 *     for (Items items = items_of(fields, "tools"); items_next(&items);) field_string(&items.item, "name");
 */
typedef struct {
    Fields item;
    const json_t *list;
    size_t next;
    char path[128];
    size_t stem; /* bytes of the path before the index */
} Items;

Items items_of(const Fields *fields, const char *name); /* an absent list is empty */
bool items_next(Items *items);                          /* false at the end, and once anything is refused */
