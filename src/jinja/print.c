/* Values as text: Python's str, repr and json.dumps. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "jinja/text.h"

static void print_quoted(Run *run, Value text) {
    bool single = !memchr(text.text, '\'', text.size) || memchr(text.text, '"', text.size);
    uint32_t quote = single ? '\'' : '"';
    run_put_code(run, quote);
    for (size_t at = 0; at < text.size;) {
        uint32_t code = text_next(text, &at);
        char escape[12] = "";
        if (code == quote || code == '\\')
            snprintf(escape, sizeof escape, "\\%c", (char)code);
        else if (code == '\n' || code == '\r' || code == '\t')
            snprintf(escape, sizeof escape, "\\%c", code == '\n' ? 'n' : code == '\r' ? 'r' : 't');
        else if (!code_is_printable(code))
            snprintf(escape, sizeof escape,
                     code < 0x100     ? "\\x%02x"
                     : code < 0x10000 ? "\\u%04x"
                                      : "\\U%08x",
                     code);
        if (*escape)
            run_puts(run, escape);
        else
            run_put_code(run, code);
    }
    run_put_code(run, quote);
}

static void print_items(Run *run, const char *open, Value value, const char *close) {
    bool pairs = value.kind == KIND_DICT;
    run_enter(run);
    run_puts(run, open);
    for (size_t i = 0; i < (size_t)value.size << pairs; i++) {
        if (i) run_puts(run, pairs && i % 2 ? ": " : ", ");
        value_print_repr(run, value.items[i]);
    }
    run_puts(run, close);
    run_leave(run);
}

/* Finding a number's shortest spelling costs as much as this many steps. */
enum { REAL_STEPS = 100 };

static void print_real(Run *run, double real) {
    run_charge(run, REAL_STEPS);
    if (isfinite(real))
        json_format_double(run->out, real);
    else
        run_puts(run, isnan(real) ? "nan" : real < 0 ? "-inf" : "inf");
    run_check_output(run);
}

void value_print_repr(Run *run, Value value) {
    char digits[24];
    switch (value.kind) {
    case KIND_UNDEFINED: run_puts(run, "Undefined"); break;
    case KIND_NONE: run_puts(run, "None"); break;
    case KIND_BOOL: run_puts(run, value.integer ? "True" : "False"); break;
    case KIND_INT: run_put(run, digits, snprintf(digits, sizeof digits, "%" PRId64, value.integer)); break;
    case KIND_FLOAT: print_real(run, value.real); break;
    case KIND_STRING:
        if (value.markup) run_puts(run, "Markup(");
        print_quoted(run, value);
        if (value.markup) run_puts(run, ")");
        break;
    case KIND_LIST: print_items(run, "[", value, "]"); break;
    case KIND_TUPLE: print_items(run, "(", value, value.size == 1 ? ",)" : ")"); break;
    case KIND_DICT: print_items(run, "{", value, "}"); break;
    case KIND_NAMESPACE: print_items(run, "<Namespace {", *value.cell, "}>"); break;
    case KIND_VIEW:
        run_puts(run, value_type_name(value));
        print_items(run, "([", value, "])");
        break;
    default: /* Python would print more, mostly an address. */
        run_puts(run, "<");
        run_puts(run, value_type_name(value));
        run_puts(run, ">");
    }
}

void value_print(Run *run, Value value) {
    if (value.kind == KIND_STRING)
        run_put_text(run, value);
    else if (value.kind != KIND_UNDEFINED)
        value_print_repr(run, value);
}

Value value_to_string(Run *run, Value value) {
    if (value.kind == KIND_STRING) return value;
    size_t mark = run->out->size;
    value_print(run, value);
    return text_since(run, mark);
}

Value value_escape(Run *run, Value value) {
    if (value.markup) return value;
    Value text = value_to_string(run, value);
    size_t mark = run->out->size;
    for (size_t at = 0; at < text.size; at++) {
        switch (text.text[at]) {
        case '&': run_puts(run, "&amp;"); break;
        case '<': run_puts(run, "&lt;"); break;
        case '>': run_puts(run, "&gt;"); break;
        case '"': run_puts(run, "&#34;"); break;
        case '\'': run_puts(run, "&#39;"); break;
        default: run_put_text(run, text_part(text, at, at + 1));
        }
    }
    text = text_since(run, mark);
    text.markup = true;
    return text;
}

static void write_json(Run *run, JsonWriter *json, Value value);

static void write_object(Run *run, JsonWriter *json, Value dict) {
    if (json->style.sort_keys) {
        Value *pairs = run_copy(run, dict.items, 2 * sizeof *pairs * dict.size);
        sort_pairs(run, pairs, dict.size, false);
        dict.items = pairs;
    }
    json_begin_object(json, NULL);
    for (size_t i = 0; i < dict.size; i++) {
        Value key = dict.items[2 * i];
        if (key.kind == KIND_NONE || is_number(key)) {
            size_t mark = run->out->size;
            value_print_json(run, key, json->style);
            key = text_since(run, mark);
        }
        json_write_key(json, need_string(run, key).text, key.size);
        write_json(run, json, dict.items[2 * i + 1]);
    }
    json_end_object(json);
}

static void write_json(Run *run, JsonWriter *json, Value value) {
    run_enter(run);
    switch (value.kind) {
    case KIND_NONE: json_write_null(json, NULL); break;
    case KIND_BOOL: json_write_bool(json, NULL, value.integer); break;
    case KIND_INT: json_write_int(json, NULL, value.integer); break;
    case KIND_FLOAT:
        run_charge(run, REAL_STEPS);
        json_write_double(json, NULL, value.real);
        break;
    case KIND_STRING: json_write_text(json, NULL, value.text, value.size); break;
    case KIND_DICT: write_object(run, json, value); break;
    case KIND_LIST:
    case KIND_TUPLE:
        json_begin_array(json, NULL);
        for (size_t i = 0; i < value.size; i++) write_json(run, json, value.items[i]);
        json_end_array(json);
        break;
    default: fail_type(run, "a value that JSON can hold", value);
    }
    run_check_output(run);
    run_leave(run);
}

void value_print_json(Run *run, Value value, JsonStyle style) {
    size_t mark = run->out->size;
    write_json(run, &(JsonWriter){.out = run->out, .style = style}, value);
    run_charge(run, (run->out->size - mark) / 4);
}
