#include "jinja/value.h"

#include "base/memory.h"
#include "jinja/text.h"

void list_add(Run *run, List *list, Value item) {
    if (list->count == list->capacity) {
        list->capacity = MAX(2 * list->capacity, 4);
        Value *items = run_allocate(run, list->capacity, sizeof *items);
        if (list->count) memcpy(items, list->items, list->count * sizeof *items);
        list->items = items;
    }
    run_charge(run, 1);
    list->items[list->count++] = item;
}

const Value *dict_find(Run *run, Value dict, Value key) {
    if (key.kind == KIND_LIST || key.kind == KIND_DICT) fail_type(run, "a key that can be hashed", key);
    run_charge(run, dict.size / 4);
    for (const Value *pair = dict.items; dict.size--; pair += 2) {
        if (key.kind != KIND_STRING) {
            if (value_equal(run, *pair, key)) return pair + 1;
        } else if (pair->size == key.size && pair->kind == KIND_STRING) {
            run_charge_bytes(run, key.size);
            if (same_text(*pair, key)) return pair + 1;
        }
    }
    return NULL;
}

void dict_put(Run *run, List *pairs, Value key, Value value) {
    const Value *old = dict_find(run, dict_value(pairs), key);
    if (old) {
        pairs->items[old - pairs->items] = value;
        return;
    }
    list_add(run, pairs, key);
    list_add(run, pairs, value);
}

Value dict_view(Run *run, Value dict, View view) {
    Value *items = run_allocate(run, dict.size, sizeof *items);
    for (size_t i = 0; i < dict.size; i++)
        items[i] = view == VIEW_ITEMS ? make_items(KIND_TUPLE, dict.items + 2 * i, 2)
                                      : dict.items[2 * i + (view == VIEW_VALUES)];
    return (Value){.kind = KIND_VIEW, .view = view, .size = dict.size, .items = items};
}

Value make_pair(Run *run, Value first, Value second) {
    Value pair[] = {first, second};
    return make_items(KIND_TUPLE, run_copy(run, pair, sizeof pair), 2);
}

Value make_cell(Run *run, Kind kind, Value content) {
    return (Value){.kind = kind, .cell = run_copy(run, &content, sizeof content)};
}

static Value container_from_json(Run *run, const json_t *json) {
    size_t count = json_array_size(json) + json_object_size(json);
    Value *items = run_allocate(run, count + json_object_size(json), sizeof *items), *at = items;
    const char *key;
    json_t *member;
    run_enter(run);
    for (size_t i = 0; i < json_array_size(json); i++) *at++ = value_from_json(run, json_array_get(json, i));
    json_object_foreach((json_t *)json, key, member) {
        *at++ = make_string(key);
        *at++ = value_from_json(run, member);
    }
    run_leave(run);
    return make_items(json_is_array(json) ? KIND_LIST : KIND_DICT, items, count);
}

Value value_from_json(Run *run, const json_t *json) {
    switch (json_typeof(json)) {
    case JSON_OBJECT:
    case JSON_ARRAY: return container_from_json(run, json);
    case JSON_STRING:
        if (json_string_length(json) > MAX_OUTPUT_BYTES)
            run_fail(run, "a string is longer than %d MiB", MAX_OUTPUT_BYTES >> 20);
        return with_trust(make_text(json_string_value(json), json_string_length(json)),
                          trust_of_string(run, json));
    case JSON_INTEGER: return make_int(json_integer_value(json));
    case JSON_REAL: return make_float(json_real_value(json));
    case JSON_NULL: return make_none();
    default: return make_bool(json_is_true(json));
    }
}

const char *value_type_name(Value value) {
    static const char *const views[] = {"dict_keys", "dict_values", "dict_items"};
    static const char *const names[] = {
        [KIND_ABSENT] = "nothing",
        [KIND_UNDEFINED] = "Undefined",
        [KIND_NONE] = "NoneType",
        [KIND_BOOL] = "bool",
        [KIND_INT] = "int",
        [KIND_FLOAT] = "float",
        [KIND_STRING] = "str",
        [KIND_LIST] = "list",
        [KIND_TUPLE] = "tuple",
        [KIND_RANGE] = "range",
        [KIND_DICT] = "dict",
        [KIND_GENERATOR] = "generator",
        [KIND_NAMESPACE] = "Namespace",
        [KIND_LOOP] = "LoopContext",
        [KIND_MACRO] = "Macro",
        [KIND_FUNCTION] = "function",
    };
    return value.kind == KIND_VIEW ? views[value.view] : names[value.kind];
}

Value need_defined(Run *run, Value value) {
    if (value.kind != KIND_UNDEFINED) return value;
    if (value.size) run_fail(run, "'%.*s' is undefined", QUOTED(value));
    run_fail(run, "an item that does not exist was used");
}

void fail_type(Run *run, const char *expected, Value found) {
    run_fail(run, "expected %s, found %s", expected, value_type_name(need_defined(run, found)));
}

Value need_string(Run *run, Value value) {
    if (value.kind != KIND_STRING) fail_type(run, "a string", value);
    return value;
}

int64_t need_int(Run *run, Value value) {
    if (!is_integer(value)) fail_type(run, "an integer", value);
    return value.integer;
}

bool value_truth(Value value) {
    if (value.kind <= KIND_NONE) return false;
    if (is_number(value)) return as_real(value) != 0;
    return value.kind > KIND_DICT || value.size > 0;
}

static bool containers_equal(Run *run, Value a, Value b) {
    bool equal = a.size == b.size && a.view == b.view;
    run_enter(run);
    for (size_t i = 0; equal && i < a.size; i++) {
        if (a.kind == KIND_DICT) {
            const Value *other = dict_find(run, b, a.items[2 * i]);
            equal = other && value_equal(run, a.items[2 * i + 1], *other);
        } else {
            equal = a.kind == KIND_VIEW ? value_contains(run, b, a.items[i])
                                        : value_equal(run, a.items[i], b.items[i]);
        }
    }
    run_leave(run);
    return equal;
}

bool value_equal(Run *run, Value a, Value b) {
    run_charge(run, 1);
    if (is_integer(a) && is_integer(b)) return a.integer == b.integer;
    if (is_number(a) && is_number(b)) return as_real(a) == as_real(b);
    if (a.kind != b.kind) return false;
    if (a.kind <= KIND_NONE) return true;
    if (a.kind > KIND_DICT) return a.cell == b.cell;
    if (a.kind != KIND_STRING) return containers_equal(run, a, b);
    if (a.size == b.size) run_charge(run, a.size / 32);
    return same_text(a, b);
}

bool value_less(Run *run, Value a, Value b) {
    if (is_integer(a) && is_integer(b)) return a.integer < b.integer;
    if (is_number(a) && is_number(b)) return as_real(a) < as_real(b);
    if (a.kind != b.kind || a.kind < KIND_STRING || a.kind > KIND_TUPLE)
        run_fail(run, "cannot order %s and %s", value_type_name(need_defined(run, a)),
                 value_type_name(need_defined(run, b)));
    size_t common = MIN(a.size, b.size);
    if (a.kind == KIND_STRING) { /* UTF-8 sorts as code points do. */
        run_charge_bytes(run, common);
        int order = memcmp(a.text, b.text, common);
        return order ? order < 0 : a.size < b.size;
    }
    size_t i = 0;
    while (i < common && value_equal(run, a.items[i], b.items[i])) i++;
    run_enter(run);
    bool less = i < common ? value_less(run, a.items[i], b.items[i]) : a.size < b.size;
    run_leave(run);
    return less;
}

bool value_contains(Run *run, Value container, Value item) {
    if (container.kind == KIND_STRING) return text_find(run, container, need_string(run, item), 0) >= 0;
    if (container.kind == KIND_DICT) return dict_find(run, container, item) != NULL;
    Value list = value_iterate(run, container);
    for (size_t i = 0; i < list.size; i++) {
        if (!value_equal(run, list.items[i], item)) continue;
        if (container.kind == KIND_GENERATOR)
            *container.cell = make_items(KIND_LIST, list.items + i + 1, list.size - i - 1);
        return true;
    }
    return false;
}

size_t value_length(Run *run, Value value) {
    if (value.kind == KIND_UNDEFINED) return 0;
    if (value.kind == KIND_STRING) return text_length(run, value);
    if (value.kind == KIND_LOOP) return value.loop->items.size;
    if (value.kind < KIND_LIST || value.kind > KIND_DICT) fail_type(run, "something with a length", value);
    return value.size;
}

Value value_iterate(Run *run, Value value) {
    if (value.kind == KIND_UNDEFINED) return make_items(KIND_LIST, NULL, 0);
    if (value.kind == KIND_STRING) return text_characters(run, value);
    if (value.kind == KIND_GENERATOR) {
        Value rest = *value.cell;
        value.cell->size = 0;
        return rest;
    }
    if (value.kind == KIND_DICT) value = dict_view(run, value, VIEW_KEYS);
    if (value.kind < KIND_LIST || value.kind > KIND_VIEW) fail_type(run, "something to loop over", value);
    return make_items(KIND_LIST, value.items, value.size);
}

/* A merge sort, since qsort is not stable and a failed comparison must be able to jump out. */
void sort_pairs(Run *run, Value *pairs, size_t count, bool reverse) {
    const size_t pair_bytes = 2 * sizeof *pairs;
    Value *merged = run_allocate(run, count, pair_bytes);
    for (size_t width = 1; width < count; width *= 2) {
        run_charge(run, count);
        for (size_t start = 0; start < count; start += 2 * width) {
            size_t middle = MIN(start + width, count), end = MIN(middle + width, count);
            for (size_t at = start, left = start, right = middle; at < end; at++) {
                bool take_right = left == middle;
                if (left < middle && right < end)
                    take_right = reverse ? value_less(run, pairs[2 * left], pairs[2 * right])
                                         : value_less(run, pairs[2 * right], pairs[2 * left]);
                memcpy(merged + 2 * at, pairs + 2 * (take_right ? right++ : left++), pair_bytes);
            }
        }
        memcpy(pairs, merged, count * pair_bytes);
    }
}
