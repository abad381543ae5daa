/* The filters over collections. Where Jinja gives a generator, so do these, though they compute it at once:
 * templates can tell, since a generator is always true, has no length and can be read only once. */
#include "base/memory.h"
#include "jinja/builtins.h"
#include "jinja/text.h"

static Value generator(Run *run, const List *list) {
    return make_cell(run, KIND_GENERATOR, list_value(list));
}

/* Follows an `attribute` argument such as "function.name" or "0". */
static Value follow(Run *run, Value item, Value path, Value fallback) {
    if (!is_given(path)) return item;
    if (path.kind != KIND_STRING) {
        item = value_item(run, item, path);
        return item.kind == KIND_UNDEFINED && is_given(fallback) ? fallback : item;
    }
    for (size_t start = 0, end; start <= path.size; start = end + 1) {
        int64_t index = 0;
        for (end = start; end < path.size && path.text[end] != '.'; end++) {
            int digit = path.text[end] - '0';
            index = index >= 0 && index < INT32_MAX && digit >= 0 && digit <= 9 ? index * 10 + digit : -1;
        }
        run_charge(run, 1 + end - start);
        item =
            value_item(run, item, end > start && index >= 0 ? make_int(index) : text_part(path, start, end));
        if (item.kind == KIND_UNDEFINED && is_given(fallback)) item = fallback;
    }
    return item;
}

static Value key_of(Run *run, Value item, Value path, Value case_sensitive) {
    Value key = follow(run, item, path, make_none());
    return key.kind == KIND_STRING && !value_truth(case_sensitive) ? text_change_case(run, key, CASE_LOWER)
                                                                   : key;
}

static Value length(Run *run, const Call *call) { return make_int((int64_t)value_length(run, call->self)); }

static Value list(Run *run, const Call *call) { return value_iterate(run, call->self); }

static Value first(Run *run, const Call *call) {
    Value all = list(run, call);
    if (all.size == 0) return make_undefined(make_none());
    if (call->self.kind == KIND_GENERATOR)
        *call->self.cell = make_items(KIND_LIST, all.items + 1, all.size - 1);
    return all.items[0];
}

static Value last(Run *run, const Call *call) {
    if (call->self.kind == KIND_GENERATOR) fail_type(run, "a list", call->self);
    Value all = list(run, call);
    return all.size ? all.items[all.size - 1] : make_undefined(make_none());
}

static Value reverse(Run *run, const Call *call) {
    Kind kind = call->self.kind;
    Value all = kind == KIND_STRING ? call->self : list(run, call);
    all = value_slice(run, all, make_none(), make_none(), make_int(-1));
    return kind == KIND_STRING || kind == KIND_GENERATOR ? all : make_cell(run, KIND_GENERATOR, all);
}

static Value pairs_of(Run *run, Value dict) {
    if (dict.kind != KIND_DICT) fail_type(run, "a dictionary", dict);
    return value_iterate(run, dict_view(run, dict, VIEW_ITEMS));
}

static Value items(Run *run, const Call *call) {
    return make_cell(run, KIND_GENERATOR,
                     call->self.kind == KIND_UNDEFINED ? list(run, call) : pairs_of(run, call->self));
}

static Value join(Run *run, const Call *call) {
    Value all = list(run, call);
    size_t mark = run->out->size;
    run_charge(run, all.size);
    for (size_t i = 0; i < all.size; i++) {
        if (i && call->at[0].kind != KIND_ABSENT) value_print(run, call->at[0]);
        value_print(run, follow(run, all.items[i], call->at[1], make_none()));
    }
    return text_since(run, mark);
}

static Value sum(Run *run, const Call *call) {
    Value all = list(run, call), total = given_or(call->at[1], make_int(0));
    run_charge(run, all.size);
    for (size_t i = 0; i < all.size; i++)
        total = value_operate(run, OP_ADD, total, follow(run, all.items[i], call->at[0], make_none()));
    return total;
}

static Value extreme(Run *run, const Call *call) {
    Value all = list(run, call), best = make_undefined(make_none()), best_key = best;
    run_charge(run, all.size);
    for (size_t i = 0; i < all.size; i++) {
        Value key = key_of(run, all.items[i], call->at[1], call->at[0]);
        if (i && !value_truth(value_operate(run, call->variant, key, best_key))) continue;
        best = all.items[i];
        best_key = key;
    }
    return best;
}

static Value unique(Run *run, const Call *call) {
    Value all = list(run, call);
    List seen = {0}, kept = {0};
    for (size_t i = 0; i < all.size; i++) {
        dict_put(run, &seen, key_of(run, all.items[i], call->at[1], call->at[0]), make_none());
        if (seen.count / 2 > kept.count) list_add(run, &kept, all.items[i]);
    }
    return generator(run, &kept);
}

static Value sorted_items(Run *run, List *keyed, Value backwards) {
    sort_pairs(run, keyed->items, keyed->count / 2, value_truth(backwards));
    return value_iterate(run, dict_view(run, dict_value(keyed), VIEW_VALUES));
}

static Value sort(Run *run, const Call *call) {
    Value all = list(run, call), paths = make_items(KIND_LIST, &call->at[2], 1);
    if (call->at[2].kind == KIND_STRING)
        paths = text_split(run, call->at[2], make_string(","), -1, SIDE_LEFT);
    List keyed = {0};
    for (size_t i = 0; i < all.size; i++) {
        List key = {0};
        for (size_t j = 0; j < paths.size; j++)
            list_add(run, &key, key_of(run, all.items[i], paths.items[j], call->at[1]));
        list_add(run, &keyed, list_value(&key));
        list_add(run, &keyed, all.items[i]);
    }
    return sorted_items(run, &keyed, call->at[0]);
}

static Value dictsort(Run *run, const Call *call) {
    Value all = pairs_of(run, call->self), by = given_or(call->at[1], make_string("key"));
    if (!is_text(by, "key") && !is_text(by, "value")) run_fail(run, "dictsort sorts by key or by value");
    List keyed = {0};
    for (size_t i = 0; i < all.size; i++) {
        list_add(run, &keyed, key_of(run, all.items[i], make_int(is_text(by, "value")), call->at[0]));
        list_add(run, &keyed, all.items[i]);
    }
    return sorted_items(run, &keyed, call->at[2]);
}

static Value batch(Run *run, const Call *call) {
    Value all = list(run, call);
    int64_t width = need_int(run, call->at[0]);
    if (width < 1) run_fail(run, "a batch needs at least one item");
    List rows = {0};
    for (size_t i = 0; i < all.size; i += width) {
        Value row = make_items(KIND_LIST, all.items + i, MIN((size_t)width, all.size - i));
        if (is_given(call->at[1]))
            row = value_concatenate(run, row,
                                    value_operate(run, OP_MULTIPLY, make_items(KIND_LIST, &call->at[1], 1),
                                                  make_int(width - row.size)));
        list_add(run, &rows, row);
    }
    return generator(run, &rows);
}

static Value shift(Run *run, Arguments *arguments, const char *what) {
    Value all = arguments->positional;
    if (all.size == 0) run_fail(run, "the name of %s is missing", what);
    arguments->positional = make_items(KIND_LIST, all.items + 1, all.size - 1);
    return all.items[0];
}

static const Builtin *known(Run *run, const Builtin *builtin, Value name) {
    if (!builtin) run_fail(run, "the filter or test '%.*s' is not supported", QUOTED(name));
    return builtin;
}

static Value map(Run *run, const Call *call) {
    List results = {0};
    if (!value_truth(call->self)) return generator(run, &results);
    Value all = list(run, call);
    Arguments rest = call->raw;
    const Value *path = rest.positional.size ? NULL : dict_find(run, rest.named, make_string("attribute"));
    const Value *fallback = dict_find(run, rest.named, make_string("default"));
    Value name = path ? make_string("") : need_string(run, shift(run, &rest, "a filter"));
    const Builtin *filter = filter_find(name);
    for (size_t i = 0; i < all.size; i++)
        list_add(run, &results,
                 path ? follow(run, all.items[i], *path, fallback ? *fallback : make_none())
                      : builtin_call(run, known(run, filter, name), all.items[i], rest));
    return generator(run, &results);
}

enum { REJECTS = 1, BY_ATTRIBUTE = 2 };

static Value choose(Run *run, const Call *call) {
    List kept = {0};
    if (!value_truth(call->self)) return generator(run, &kept);
    Value all = list(run, call);
    Arguments rest = call->raw;
    Value path = call->variant & BY_ATTRIBUTE ? shift(run, &rest, "an attribute") : make_none();
    bool has_test = rest.positional.size > 0;
    Value name = has_test ? need_string(run, shift(run, &rest, "a test")) : make_string("");
    const Builtin *test = builtin_find(predicates, name);
    run_charge(run, all.size);
    for (size_t i = 0; i < all.size; i++) {
        Value verdict = follow(run, all.items[i], path, make_none());
        if (has_test) verdict = builtin_call(run, known(run, test, name), verdict, rest);
        if (value_truth(verdict) != (call->variant & REJECTS)) list_add(run, &kept, all.items[i]);
    }
    return generator(run, &kept);
}

const Builtin list_filters[] = {
    {"batch", batch, 0, "linecount fill_with?"},
    {"count", length, 0, ""},
    {"dictsort", dictsort, 0, "case_sensitive? by? reverse?"},
    {"first", first, 0, ""},
    {"items", items, 0, ""},
    {"join", join, 0, "d? attribute?"},
    {"last", last, 0, ""},
    {"length", length, 0, ""},
    {"list", list, 0, ""},
    {"map", map, 0, "*"},
    {"max", extreme, OP_GREATER, "case_sensitive? attribute?"},
    {"min", extreme, OP_LESS, "case_sensitive? attribute?"},
    {"reject", choose, REJECTS, "*"},
    {"rejectattr", choose, REJECTS | BY_ATTRIBUTE, "*"},
    {"reverse", reverse, 0, ""},
    {"select", choose, 0, "*"},
    {"selectattr", choose, BY_ATTRIBUTE, "*"},
    {"sort", sort, 0, "reverse? case_sensitive? attribute?"},
    {"sum", sum, 0, "attribute? start?"},
    {"unique", unique, 0, "case_sensitive? attribute?"},
    {0},
};
