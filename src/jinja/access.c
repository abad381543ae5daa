/* Attributes, items and slices. What does not exist is undefined; only looking into that is an error. */
#include "base/memory.h"
#include "jinja/builtins.h"
#include "jinja/text.h"

static Value loop_attribute(const Loop *loop, Value name) {
    int64_t index = loop->index, length = loop->items.size;
    if (is_text(name, "index0")) return make_int(index);
    if (is_text(name, "index")) return make_int(index + 1);
    if (is_text(name, "first")) return make_bool(index == 0);
    if (is_text(name, "last")) return make_bool(index == length - 1);
    if (is_text(name, "length")) return make_int(length);
    if (is_text(name, "revindex0")) return make_int(length - index - 1);
    if (is_text(name, "revindex")) return make_int(length - index);
    if (is_text(name, "depth0")) return make_int(loop->depth);
    if (is_text(name, "depth")) return make_int(loop->depth + 1);
    if (is_text(name, "previtem") && index > 0) return loop->items.items[index - 1];
    if (is_text(name, "nextitem") && index + 1 < length) return loop->items.items[index + 1];
    return (Value){0};
}

/* What Python's getattr would find, or KIND_ABSENT. */
static Value own_attribute(Run *run, Value object, Value name) {
    const Builtin *method = NULL;
    if (object.kind == KIND_NAMESPACE) {
        const Value *found = dict_find(run, *object.cell, name);
        if (found) return name.size && *name.text == '_' ? make_undefined(name) : *found;
    } else if (object.kind == KIND_LOOP) {
        Value found = loop_attribute(object.loop, name);
        if (found.kind != KIND_ABSENT) return found;
        method = builtin_find(loop_methods, name);
    } else if (object.kind == KIND_DICT) {
        method = builtin_find(dict_methods, name);
    } else if (object.kind == KIND_STRING) {
        method = builtin_find(string_methods, name);
    } else if (is_indexed(object)) {
        method = builtin_find(list_methods, name);
    }
    if (!method) return (Value){0};
    return method->function ? make_function(run, method, object) : make_undefined(name);
}

Value dict_attribute(Run *run, Value dict, Value name) {
    const Value *item = dict_find(run, dict, name);
    return item ? *item : make_undefined(name);
}

Value value_attribute(Run *run, Value object, Value name) {
    Value own = own_attribute(run, need_defined(run, object), name);
    if (own.kind != KIND_ABSENT) return own;
    return object.kind == KIND_DICT ? dict_attribute(run, object, name) : make_undefined(name);
}

static Value characters_between(Run *run, Value text, int64_t start, int64_t count) {
    text = text_part(text, text_offset(run, text, start), text.size);
    return text_part(text, 0, text_offset(run, text, count));
}

Value value_item(Run *run, Value object, Value key) {
    need_defined(run, object);
    if (object.kind == KIND_DICT && key.kind != KIND_LIST && key.kind != KIND_DICT) {
        const Value *item = dict_find(run, object, key);
        if (item) return *item;
    } else if (is_integer(key) && (is_indexed(object) || object.kind == KIND_STRING)) {
        int64_t length = (int64_t)value_length(run, object);
        int64_t index = key.integer < 0 ? key.integer + length : key.integer;
        if (index >= 0 && index < length)
            return is_indexed(object) ? object.items[index] : characters_between(run, object, index, 1);
    }
    if (key.kind != KIND_STRING) return make_undefined(key);
    return given_or(own_attribute(run, object, key), make_undefined(key));
}

static int64_t slice_bound(Run *run, Value bound, int64_t length, bool backwards, int64_t fallback) {
    if (!is_given(bound)) return fallback;
    int64_t index = need_int(run, bound);
    return index < 0 ? MAX(index + length, -(int64_t)backwards) : MIN(index, length - backwards);
}

Value value_slice(Run *run, Value object, Value start, Value stop, Value step) {
    if (!is_indexed(object) && object.kind != KIND_STRING) fail_type(run, "a list or a string", object);
    int64_t length = (int64_t)value_length(run, object), stride = is_given(step) ? need_int(run, step) : 1;
    if (stride == 0) run_fail(run, "the step of a slice is zero");
    stride = MAX(MIN(stride, INT32_MAX), INT32_MIN);
    bool backwards = stride < 0;
    int64_t first = slice_bound(run, start, length, backwards, backwards ? length - 1 : 0);
    int64_t end = slice_bound(run, stop, length, backwards, backwards ? -1 : length);
    int64_t count = MAX((end - first + stride + (backwards ? 1 : -1)) / stride, 0);
    if (object.kind == KIND_STRING && stride == 1) return characters_between(run, object, first, count);
    if (count == 0) return object.kind == KIND_STRING ? make_string("") : make_items(object.kind, NULL, 0);
    if (stride == 1) return make_items(object.kind, object.items + first, count);

    const Value *items = value_iterate(run, object).items;
    if (object.kind == KIND_STRING) {
        size_t mark = run->out->size;
        for (int64_t i = 0; i < count; i++) value_print(run, items[first + i * stride]);
        return text_since(run, mark);
    }
    Value *chosen = run_allocate(run, count, sizeof *chosen);
    for (int64_t i = 0; i < count; i++) chosen[i] = items[first + i * stride];
    return make_items(object.kind, chosen, count);
}
