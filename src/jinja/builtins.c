/* Calling a builtin, and the global functions. */
#include "jinja/builtins.h"

#include <time.h>

#include "jinja/text.h"

const Builtin *builtin_find(const Builtin *table, Value name) {
    for (; name.size && table->name; table++)
        if (*table->name == *name.text && is_text(name, table->name)) return table;
    return NULL;
}

const Builtin *filter_find(Value name) {
    const Builtin *filter = builtin_find(text_filters, name);
    return filter ? filter : builtin_find(list_filters, name);
}

static void bind(Run *run, const Builtin *builtin, Call *call) {
    Value positional = call->raw.positional, named = call->raw.named;
    size_t count = 0, used = 0;
    for (const char *at = builtin->parameters; *at; count++) {
        Value name = make_text(at, strcspn(at, "? "));
        at += name.size;
        const Value *value = count < positional.size ? &positional.items[count] : dict_find(run, named, name);
        if (!value && *at != '?') run_fail(run, "%s needs the argument '%.*s'", builtin->name, QUOTED(name));
        if (value) call->at[count] = *value;
        used += value != NULL;
        at += strspn(at, "? ");
    }
    if (used != positional.size + named.size)
        run_fail(run, "%s was given an argument that it does not take", builtin->name);
}

Value builtin_call(Run *run, const Builtin *builtin, Value self, Arguments arguments) {
    Call call = {.self = self, .raw = arguments, .variant = builtin->variant};
    if (*builtin->parameters != '*') bind(run, builtin, &call);
    run_enter(run);
    Value result = builtin->function(run, &call);
    run_leave(run);
    return result;
}

static Value range(Run *run, const Call *call) {
    enum { MAX_RANGE = 100000 }; /* the limit of Jinja's sandbox */
    bool has_start = call->at[1].kind != KIND_ABSENT;
    int64_t at = has_start ? need_int(run, call->at[0]) : 0, stop = need_int(run, call->at[has_start]);
    int64_t step = need_int(run, given_or(call->at[2], make_int(1)));
    if (step == 0) run_fail(run, "the step of a range is zero");
    List items = {0};
    while (step > 0 ? at < stop : at > stop) {
        if (items.count == MAX_RANGE) run_fail(run, "a range has more than %d items", MAX_RANGE);
        list_add(run, &items, make_int(at));
        if (__builtin_add_overflow(at, step, &at)) break;
    }
    return make_items(KIND_RANGE, items.items, items.count);
}

static Value dict(Run *run, const Call *call) {
    Value positional = call->raw.positional, named = call->raw.named;
    if (positional.size > 1) run_fail(run, "a dictionary is made from at most one positional argument");
    List pairs = {0};
    if (positional.size) {
        Value source = need_defined(run, positional.items[0]);
        source = source.kind == KIND_DICT ? dict_view(run, source, VIEW_ITEMS) : value_iterate(run, source);
        for (size_t i = 0; i < source.size; i++) {
            Value pair = value_iterate(run, source.items[i]);
            if (pair.size != 2) run_fail(run, "a dictionary is made from pairs");
            dict_put(run, &pairs, pair.items[0], pair.items[1]);
        }
    }
    for (size_t i = 0; i < named.size; i++) dict_put(run, &pairs, named.items[2 * i], named.items[2 * i + 1]);
    return call->variant == KIND_DICT ? dict_value(&pairs)
                                      : make_cell(run, KIND_NAMESPACE, dict_value(&pairs));
}

/* `self` is a cell that holds the separator and whether it is due. */
static Value next_separator(Run *run, const Call *call) {
    Value *state = call->self.cell, separator = state->items[0];
    if (value_truth(state->items[1])) return separator;
    *state = make_pair(run, separator, make_bool(true));
    return make_string("");
}

static Value joiner(Run *run, const Call *call) {
    static const Builtin next = {"a joiner", next_separator, 0, ""};
    Value state = make_pair(run, given_or(call->at[0], make_string(", ")), make_bool(false));
    return make_function(run, &next, make_cell(run, KIND_NAMESPACE, state));
}

static Value raise_exception(Run *run, const Call *call) {
    Value message = value_to_string(run, call->at[0]);
    run_raise(run, message.text, message.size);
}

static Value strftime_now(Run *run, const Call *call) {
    enum { MAX_DATE_BYTES = 1024 };
    /* The final dot tells an empty result from one that did not fit. */
    Value format = value_concatenate(run, need_string(run, call->at[0]), make_text(".", 2));
    char *text = run_allocate(run, MAX_DATE_BYTES, 1);
    time_t now = time(NULL);
    struct tm local;
    size_t size = strftime(text, MAX_DATE_BYTES, format.text, localtime_r(&now, &local));
    if (size == 0) run_fail(run, "a date is longer than %d bytes", MAX_DATE_BYTES);
    return make_text(text, size - 1);
}

const Builtin global_functions[] = {
    {"dict", dict, KIND_DICT, "*"},
    {"joiner", joiner, 0, "sep?"},
    {"namespace", dict, KIND_NAMESPACE, "*"},
    {"raise_exception", raise_exception, 0, "message"},
    {"range", range, 0, "start stop? step?"},
    {"strftime_now", strftime_now, 0, "format"},
    {0},
};
