/* The methods of strings, lists, dictionaries and `loop`. */
#include "jinja/builtins.h"
#include "jinja/text.h"

static Value strip(Run *run, const Call *call) {
    return text_strip(run, call->self, call->at[0], call->variant);
}

static int64_t limit_of(Run *run, Value limit) { return need_int(run, given_or(limit, make_int(-1))); }

static Value split(Run *run, const Call *call) {
    return text_split(run, call->self, call->at[0], limit_of(run, call->at[1]), call->variant);
}

static Value splitlines(Run *run, const Call *call) {
    return text_lines(run, call->self, value_truth(call->at[0]));
}

static Value partition(Run *run, const Call *call) {
    Value parts = text_split(run, call->self, need_string(run, call->at[0]), 1, call->variant);
    Value three[] = {make_string(""), make_string(""), make_string("")};
    if (parts.size == 2) {
        three[0] = parts.items[0];
        three[1] = call->at[0];
        three[2] = parts.items[1];
    } else {
        three[call->variant == SIDE_LEFT ? 0 : 2] = call->self;
    }
    return make_items(KIND_TUPLE, run_copy(run, three, sizeof three), 3);
}

static Value replace(Run *run, const Call *call) {
    return text_replace(run, call->self, need_string(run, call->at[0]), need_string(run, call->at[1]),
                        limit_of(run, call->at[2]));
}

static Value change_case(Run *run, const Call *call) {
    return text_change_case(run, call->self, call->variant);
}

static Value has_case(Run *run, const Call *call) {
    return make_bool(text_has_case(run, call->self, call->variant));
}

enum { CLASS_LETTER = 1, CLASS_DIGIT = 2, CLASS_SPACE = 4 };

static Value is_of_class(Run *run, const Call *call) {
    run_charge(run, call->self.size);
    for (size_t at = 0; at < call->self.size;) {
        uint32_t code = text_next(call->self, &at);
        int class = code_is_letter(code)  ? CLASS_LETTER
                    : code_is_digit(code) ? CLASS_DIGIT
                    : code_is_space(code) ? CLASS_SPACE
                                          : 0;
        if (!(class & call->variant)) return make_bool(false);
    }
    return make_bool(call->self.size > 0);
}

/* The part of the string between the arguments `start` and `end`, or KIND_ABSENT if it starts past it. */
static Value searched_part(Run *run, const Call *call) {
    if (!is_given(call->at[1]) && !is_given(call->at[2])) return call->self;
    if (is_given(call->at[1]) && need_int(run, call->at[1]) > (int64_t)text_length(run, call->self))
        return (Value){0};
    return value_slice(run, call->self, call->at[1], call->at[2], make_none());
}

static bool has_affix(Run *run, Value text, Value affix, Side side) {
    if (need_string(run, affix).size > text.size) return false;
    run_charge_bytes(run, affix.size);
    return memcmp(text.text + (side == SIDE_LEFT ? 0 : text.size - affix.size), affix.text, affix.size) == 0;
}

static Value starts_or_ends(Run *run, const Call *call) {
    Value text = searched_part(run, call);
    Value choices = call->at[0].kind == KIND_TUPLE ? call->at[0] : make_items(KIND_TUPLE, call->at, 1);
    run_charge(run, choices.size);
    for (size_t i = 0; text.kind == KIND_STRING && i < choices.size; i++)
        if (has_affix(run, text, choices.items[i], call->variant)) return make_bool(true);
    return make_bool(false);
}

static Value remove_affix(Run *run, const Call *call) {
    Value text = call->self, affix = call->at[0];
    if (!has_affix(run, text, affix, call->variant)) return text;
    return call->variant == SIDE_LEFT ? text_part(text, affix.size, text.size)
                                      : text_part(text, 0, text.size - affix.size);
}

static Value find(Run *run, const Call *call) {
    Value text = searched_part(run, call), part = need_string(run, call->at[0]);
    if (text.kind == KIND_ABSENT) return make_int(-1);
    int64_t at = call->variant == SIDE_LEFT ? text_find(run, text, part, 0) : text_find_last(run, text, part);
    if (at < 0) return make_int(-1);
    return make_int((int64_t)text_length(run, text_part(call->self, 0, text.text - call->self.text + at)));
}

static Value find_or_fail(Run *run, const Call *call) {
    Value index = find(run, call);
    if (index.integer < 0) run_fail(run, "the substring was not found");
    return index;
}

static Value count_parts(Run *run, const Call *call) {
    Value text = searched_part(run, call), part = need_string(run, call->at[0]);
    if (text.kind == KIND_ABSENT) return make_int(0);
    if (part.size == 0) return make_int((int64_t)text_length(run, text) + 1);
    int64_t count = 0;
    for (int64_t at = 0; (at = text_find(run, text, part, at)) >= 0; at += part.size) count++;
    return make_int(count);
}

static Value join(Run *run, const Call *call) {
    Value items = value_iterate(run, call->at[0]);
    size_t mark = run->out->size;
    for (size_t i = 0; i < items.size; i++) {
        if (i) value_print(run, call->self);
        value_print(run, need_string(run, items.items[i]));
    }
    return text_since(run, mark);
}

static Value format(Run *run, const Call *call) {
    return text_format(run, call->self, call->raw.positional, call->raw.named);
}

static Value pad(Run *run, const Call *call) {
    return text_pad(run, call->self, need_int(run, call->at[0]), given_or(call->at[1], make_string(" ")),
                    call->variant);
}

static Value zfill(Run *run, const Call *call) {
    Value text = call->self;
    bool sign = text.size && (*text.text == '-' || *text.text == '+');
    int64_t width = need_int(run, call->at[0]);
    Value digits = text_part(text, sign, text.size);
    if (width > 0) digits = text_pad(run, digits, width - sign, make_string("0"), SIDE_LEFT);
    return value_concatenate(run, text_part(text, 0, sign), digits);
}

const Builtin string_methods[] = {
    {"capitalize", change_case, CASE_CAPITALIZE, ""},
    {"center", pad, SIDE_BOTH, "width fillchar?"},
    {"count", count_parts, 0, "sub start? end?"},
    {"endswith", starts_or_ends, SIDE_RIGHT, "suffix start? end?"},
    {"find", find, SIDE_LEFT, "sub start? end?"},
    {"format", format, 0, "*"},
    {"index", find_or_fail, SIDE_LEFT, "sub start? end?"},
    {"isalnum", is_of_class, CLASS_LETTER | CLASS_DIGIT, ""},
    {"isalpha", is_of_class, CLASS_LETTER, ""},
    {"isdecimal", is_of_class, CLASS_DIGIT, ""},
    {"isdigit", is_of_class, CLASS_DIGIT, ""},
    {"islower", has_case, CASE_LOWER, ""},
    {"isspace", is_of_class, CLASS_SPACE, ""},
    {"isupper", has_case, CASE_UPPER, ""},
    {"join", join, 0, "iterable"},
    {"ljust", pad, SIDE_RIGHT, "width fillchar?"},
    {"lower", change_case, CASE_LOWER, ""},
    {"lstrip", strip, SIDE_LEFT, "chars?"},
    {"partition", partition, SIDE_LEFT, "sep"},
    {"removeprefix", remove_affix, SIDE_LEFT, "prefix"},
    {"removesuffix", remove_affix, SIDE_RIGHT, "suffix"},
    {"replace", replace, 0, "old new count?"},
    {"rfind", find, SIDE_RIGHT, "sub start? end?"},
    {"rindex", find_or_fail, SIDE_RIGHT, "sub start? end?"},
    {"rjust", pad, SIDE_LEFT, "width fillchar?"},
    {"rpartition", partition, SIDE_RIGHT, "sep"},
    {"rsplit", split, SIDE_RIGHT, "sep? maxsplit?"},
    {"rstrip", strip, SIDE_RIGHT, "chars?"},
    {"split", split, SIDE_LEFT, "sep? maxsplit?"},
    {"splitlines", splitlines, 0, "keepends?"},
    {"startswith", starts_or_ends, SIDE_LEFT, "prefix start? end?"},
    {"strip", strip, SIDE_BOTH, "chars?"},
    {"title", change_case, CASE_TITLE, ""},
    {"upper", change_case, CASE_UPPER, ""},
    {"zfill", zfill, 0, "width"},
    {0},
};

static Value copy(Run *run, const Call *call) {
    (void)run;
    return call->self;
}

static Value count_items(Run *run, const Call *call) {
    int64_t count = 0;
    for (size_t i = 0; i < call->self.size; i++) count += value_equal(run, call->self.items[i], call->at[0]);
    return make_int(count);
}

static Value index_of(Run *run, const Call *call) {
    for (uint32_t i = 0; i < call->self.size; i++)
        if (value_equal(run, call->self.items[i], call->at[0])) return make_int(i);
    run_fail(run, "the item is not in the list");
}

const Builtin list_methods[] = {
    {"copy", copy, 0, ""},
    {"count", count_items, 0, "value"},
    {"index", index_of, 0, "value"},
    {0},
};

static Value get(Run *run, const Call *call) {
    const Value *found = dict_find(run, call->self, call->at[0]);
    return found ? *found : given_or(call->at[1], make_none());
}

static Value view(Run *run, const Call *call) { return dict_view(run, call->self, call->variant); }

const Builtin dict_methods[] = {
    {"copy", copy, 0, ""},
    {"get", get, 0, "key default?"},
    {"items", view, VIEW_ITEMS, ""},
    {"keys", view, VIEW_KEYS, ""},
    {"values", view, VIEW_VALUES, ""},
    /* The sandbox makes these undefined, and they still hide keys of the same names. */
    {.name = "clear"},
    {.name = "pop"},
    {.name = "popitem"},
    {.name = "setdefault"},
    {.name = "update"},
    {0},
};

static Value cycle(Run *run, const Call *call) {
    Value choices = call->raw.positional;
    if (choices.size == 0) run_fail(run, "loop.cycle needs something to cycle through");
    return choices.items[call->self.loop->index % choices.size];
}

static Value changed(Run *run, const Call *call) {
    Loop *loop = call->self.loop;
    Value now = call->raw.positional;
    if (value_equal(run, loop->last_changed, now)) return make_bool(false);
    loop->last_changed = make_items(KIND_LIST, run_copy(run, now.items, now.size * sizeof now), now.size);
    return make_bool(true);
}

const Builtin loop_methods[] = {
    {"changed", changed, 0, "*"},
    {"cycle", cycle, 0, "*"},
    {0},
};
