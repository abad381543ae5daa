/* The filters that give a string or a number. */
#include <errno.h>
#include <math.h>
#include <stdio.h>

#include "base/memory.h"
#include "jinja/builtins.h"
#include "jinja/text.h"

static Value string(Run *run, const Call *call) { return value_to_string(run, call->self); }

static Value safe(Run *run, const Call *call) {
    Value text = string(run, call);
    text.markup = true;
    return text;
}

static Value escape(Run *run, const Call *call) { return value_escape(run, call->self); }

static Value fallback(Run *run, const Call *call) {
    (void)run;
    bool missing =
        call->self.kind == KIND_UNDEFINED || (value_truth(call->at[1]) && !value_truth(call->self));
    return missing ? given_or(call->at[0], make_string("")) : call->self;
}

static Value trim(Run *run, const Call *call) {
    return text_strip(run, string(run, call), call->at[0], SIDE_BOTH);
}

static Value change_case(Run *run, const Call *call) {
    return text_change_case(run, string(run, call), call->variant);
}

static bool ends_word(uint32_t code) {
    return code_is_space(code) || (code && code < 0x80 && strchr("-({[<", code));
}

/* Unlike str.title, it starts no word at an apostrophe or a digit. */
static Value title(Run *run, const Call *call) {
    Value text = string(run, call);
    size_t mark = run->out->size;
    for (size_t at = 0, start = 0; at < text.size; start = at) {
        bool ended = ends_word(text_next(text, &at));
        size_t second = at;
        while (!ended && at < text.size) ended = ends_word(text_next(text, &at));
        value_print(run, text_change_case(run, text_part(text, start, second), CASE_UPPER));
        value_print(run, text_change_case(run, text_part(text, second, at), CASE_LOWER));
    }
    return text_since(run, mark);
}

static Value wordcount(Run *run, const Call *call) {
    Value text = string(run, call);
    int64_t count = 0;
    bool in_word = false;
    run_charge(run, text.size);
    for (size_t at = 0; at < text.size;) {
        uint32_t code = text_next(text, &at);
        bool letter = code == '_' || code_is_letter(code) || code_is_digit(code);
        count += letter && !in_word;
        in_word = letter;
    }
    return make_int(count);
}

static Value replace(Run *run, const Call *call) {
    return text_replace(run, string(run, call), value_to_string(run, call->at[0]),
                        value_to_string(run, call->at[1]),
                        is_given(call->at[2]) ? need_int(run, call->at[2]) : -1);
}

static Value center(Run *run, const Call *call) {
    int64_t width = need_int(run, given_or(call->at[0], make_int(80)));
    return text_pad(run, string(run, call), width, make_string(" "), SIDE_BOTH);
}

static Value format(Run *run, const Call *call) {
    Value positional = call->raw.positional, named = call->raw.named;
    if (positional.size && named.size) run_fail(run, "format takes positional or named arguments, not both");
    positional.kind = KIND_TUPLE;
    return text_percent(run, string(run, call), named.size ? named : positional);
}

/* One level of indentation, given as itself or as a number of spaces. */
static Value indentation(Run *run, Value width) {
    if (width.kind == KIND_STRING) return width;
    return value_operate(run, OP_MULTIPLY, make_string(" "), width);
}

static Value indent(Run *run, const Call *call) {
    Value margin = indentation(run, given_or(call->at[0], make_int(4)));
    Value lines =
        text_lines(run, value_concatenate(run, need_string(run, call->self), make_string("\n")), false);
    size_t mark = run->out->size;
    for (size_t i = 0; i < lines.size; i++) {
        if (i) run_puts(run, "\n");
        if (i ? lines.items[i].size || value_truth(call->at[2]) : value_truth(call->at[1]))
            value_print(run, margin);
        value_print(run, lines.items[i]);
    }
    return text_since(run, mark);
}

static Value truncate_text(Run *run, const Call *call) {
    Value end = need_string(run, given_or(call->at[2], make_string("...")));
    int64_t limit = need_int(run, given_or(call->at[0], make_int(255)));
    int64_t leeway = is_given(call->at[3]) ? need_int(run, call->at[3]) : 5;
    int64_t end_length = (int64_t)text_length(run, end);
    if (limit < end_length || leeway < 0) run_fail(run, "truncate was given too small a length or leeway");
    if ((int64_t)value_length(run, call->self) - leeway <= limit) return call->self;
    Value text = need_string(run, call->self);
    text = text_part(text, 0, text_offset(run, text, limit - end_length));
    if (!value_truth(call->at[1])) text = text_split(run, text, make_string(" "), 1, SIDE_RIGHT).items[0];
    return value_concatenate(run, text, end);
}

static const char *terminated(Run *run, Value text) {
    return value_concatenate(run, need_string(run, text), make_text("", 1)).text;
}

/* The JSON writer repeats these between checks of the output's size, so they must be short. */
static const char *json_spacing(Run *run, Value text) {
    enum { MAX_SPACING_BYTES = 64 };
    if (need_string(run, text).size > MAX_SPACING_BYTES)
        run_fail(run, "an indent or a separator is longer than %d bytes", MAX_SPACING_BYTES);
    return terminated(run, text);
}

static Value tojson(Run *run, const Call *call) {
    JsonStyle style = {.item_separator = is_given(call->at[1]) ? "," : ", ",
                       .key_separator = ": ",
                       .ensure_ascii = value_truth(call->at[0]),
                       .sort_keys = value_truth(call->at[3]),
                       .allow_nan = true};
    if (is_given(call->at[1])) style.indent = json_spacing(run, indentation(run, call->at[1]));
    if (is_given(call->at[2])) {
        Value separators = value_iterate(run, call->at[2]);
        if (separators.size != 2) run_fail(run, "tojson takes two separators");
        style.item_separator = json_spacing(run, separators.items[0]);
        style.key_separator = json_spacing(run, separators.items[1]);
    }
    size_t mark = run->out->size;
    value_print_json(run, call->self, style);
    return text_since(run, mark);
}

/* The text as C reads numbers: without white space around it, or underscores between its digits. */
static const char *number_text(Run *run, Value text) {
    text = text_strip(run, text, make_none(), SIDE_BOTH);
    char *plain = run_allocate(run, text.size + 1, 1), *end = plain;
    run_charge(run, text.size);
    for (size_t i = 0; i < text.size; i++) {
        char byte = text.text[i];
        bool grouping = byte == '_' && i && i + 1 < text.size && code_is_digit((uint8_t)text.text[i - 1]) &&
                        code_is_digit((uint8_t)text.text[i + 1]);
        if (!grouping) *end++ = byte ? byte : '?';
    }
    *end = 0;
    return plain;
}

static bool read_real(Run *run, Value value, double *real) {
    *real = is_number(need_defined(run, value)) ? as_real(value) : 0;
    if (value.kind != KIND_STRING) return is_number(value);
    const char *text = number_text(run, value);
    char *end;
    *real = strtod(text, &end);
    return end > text && !*end && !strpbrk(text, "xX(");
}

static Value to_float(Run *run, const Call *call) {
    double real;
    return read_real(run, call->self, &real) ? make_float(real) : given_or(call->at[0], make_float(0));
}

static Value to_int(Run *run, const Call *call) {
    if (is_integer(call->self)) return make_int(call->self.integer);
    int64_t base = need_int(run, given_or(call->at[1], make_int(10)));
    if (call->self.kind == KIND_STRING && base >= 2 && base <= 36) {
        const char *text = number_text(run, call->self);
        char *end;
        errno = 0;
        int64_t integer = strtoll(text, &end, (int)base);
        if (end > text && !*end && !errno) return make_int(integer);
    }
    double real;
    if (!read_real(run, call->self, &real) || !isfinite(real)) return given_or(call->at[0], make_int(0));
    if (fabs(real) >= 0x1p63) run_fail(run, "an integer does not fit in 64 bits");
    return make_int((int64_t)real);
}

static Value absolute(Run *run, const Call *call) {
    if (call->self.kind == KIND_FLOAT) return make_float(fabs(call->self.real));
    return need_int(run, call->self) < 0 ? value_negate(run, call->self) : make_int(call->self.integer);
}

static Value round_number(Run *run, const Call *call) {
    enum { MAX_PLACES = 100 };
    Value method = given_or(call->at[1], make_string("common"));
    int64_t places = need_int(run, given_or(call->at[0], make_int(0)));
    if (!is_number(call->self)) fail_type(run, "a number", call->self);
    if (places < -MAX_PLACES || places > MAX_PLACES)
        run_fail(run, "round takes at most %d places", MAX_PLACES);
    double real = as_real(call->self), scale = pow(10, (double)places);
    /* Python rounds to an integer here, which has no negative zero. */
    if (is_text(method, "ceil")) return make_float((ceil(real * scale) + 0.0) / scale);
    if (is_text(method, "floor")) return make_float((floor(real * scale) + 0.0) / scale);
    if (!is_text(method, "common")) run_fail(run, "round's method must be common, ceil or floor");
    if (places < 0) {
        double unit = pow(10, (double)-places);
        real = nearbyint(real / unit) * unit;
        return is_integer(call->self) && fabs(real) < 0x1p63 ? make_int((int64_t)real) : make_float(real);
    }
    if (is_integer(call->self)) return make_int(call->self.integer);
    char text[320 + MAX_PLACES]; /* Printing rounds the exact binary value, as Python does. */
    run_charge(run, snprintf(text, sizeof text, "%.*f", (int)places, real) + 100);
    return make_float(strtod(text, NULL));
}

const Builtin text_filters[] = {
    {"abs", absolute, 0, ""},
    {"capitalize", change_case, CASE_CAPITALIZE, ""},
    {"center", center, 0, "width?"},
    {"d", fallback, 0, "default_value? boolean?"},
    {"default", fallback, 0, "default_value? boolean?"},
    {"e", escape, 0, ""},
    {"escape", escape, 0, ""},
    {"float", to_float, 0, "default?"},
    {"format", format, 0, "*"},
    {"indent", indent, 0, "width? first? blank?"},
    {"int", to_int, 0, "default? base?"},
    {"lower", change_case, CASE_LOWER, ""},
    {"replace", replace, 0, "old new count?"},
    {"round", round_number, 0, "precision? method?"},
    {"safe", safe, 0, ""},
    {"string", string, 0, ""},
    {"title", title, 0, ""},
    {"tojson", tojson, 0, "ensure_ascii? indent? separators? sort_keys?"},
    {"trim", trim, 0, "chars?"},
    {"truncate", truncate_text, 0, "length? killwords? end? leeway?"},
    {"upper", change_case, CASE_UPPER, ""},
    {"wordcount", wordcount, 0, ""},
    {0},
};
