/* Python's two ways to format: "%5d" and "{:5d}". Both are read into one Field. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "base/memory.h"
#include "jinja/text.h"

enum { MAX_FIELD_DIGITS = 1000 }; /* of a width or a precision */

typedef struct {
    Value fill;
    char align; /* < > ^, or = to fill behind the sign; 0 for the type's own */
    char sign;  /* + or a space before numbers that are not negative */
    char type;
    int width, precision; /* -1 for no precision */
} Field;

typedef struct {
    Value text;
    size_t at;
} Reader;

static char peek(const Reader *reader) {
    return reader->at < reader->text.size ? reader->text.text[reader->at] : 0;
}

/* Steps over the next byte and returns it, if it is one of `bytes`; else 0. */
static char take(Reader *reader, const char *bytes) {
    char byte = peek(reader);
    if (!byte || !strchr(bytes, byte)) return 0;
    reader->at++;
    return byte;
}

static Value take_until(Reader *reader, const char *stops) {
    size_t start = reader->at;
    while (reader->at < reader->text.size && !(peek(reader) && strchr(stops, peek(reader)))) reader->at++;
    return text_part(reader->text, start, reader->at);
}

static int take_number(Run *run, Reader *reader) {
    int number = 0;
    for (char digit; (digit = take(reader, "0123456789"));) {
        number = number * 10 + digit - '0';
        if (number > MAX_FIELD_DIGITS) run_fail(run, "a number in a format exceeds %d", MAX_FIELD_DIGITS);
    }
    return number;
}

static Value spell_magnitude(Run *run, Value number, const Field *field) {
    size_t mark = run->out->size;
    run_charge(run, 100 + MAX(field->precision, 0));
    if (strchr("doxX", field->type)) {
        int64_t integer = need_int(run, number);
        char format[] = {'%', '.', '*', 'j', field->type == 'd' ? 'u' : field->type, 0};
        buffer_printf(run->out, format, MAX(field->precision, 1),
                      integer < 0 ? -(uintmax_t)integer : (uintmax_t)integer);
    } else if (strchr("eEfFgG%", field->type)) {
        bool percent = field->type == '%';
        char format[] = {'%', '.', '*', percent ? 'f' : field->type, 0};
        buffer_printf(run->out, format, field->precision, fabs(as_real(number)) * (percent ? 100 : 1));
        if (percent) run_puts(run, "%");
    } else if (field->type == 'r' && field->precision < 0) {
        value_print(run, make_float(fabs(as_real(number))));
    } else {
        run_fail(run, "this format of a number is not supported");
    }
    return text_since(run, mark);
}

static void put_field(Run *run, Value value, Field field) {
    Value sign = make_string("");
    if (field.type == 's') {
        value = need_string(run, value);
        if (field.precision >= 0) value = text_part(value, 0, text_offset(run, value, field.precision));
    } else {
        if (!is_number(value)) fail_type(run, "a number", value);
        sign = signbit(as_real(value)) ? make_string("-") : make_text(&field.sign, field.sign != 0);
        value = spell_magnitude(run, value, &field);
    }
    int64_t gap = MAX(field.width - (int64_t)(sign.size + text_length(run, value)), 0);
    if (!field.align) field.align = field.type == 's' ? '<' : '>';
    int64_t before = field.align == '<' ? 0 : field.align == '^' ? gap / 2 : gap;
    if (field.align == '=') value_print(run, sign);
    for (int64_t i = 0; i < before; i++) value_print(run, field.fill);
    if (field.align != '=') value_print(run, sign);
    value_print(run, value);
    for (int64_t i = before; i < gap; i++) value_print(run, field.fill);
}

static Value convert(Run *run, Value value, char conversion) {
    size_t mark = run->out->size;
    (conversion == 'r' ? value_print_repr : value_print)(run, value);
    return text_since(run, mark);
}

static void put_percent_field(Run *run, Reader *reader, Value value) {
    Field field = {.fill = make_string(" "), .align = '>'};
    bool zeros = false;
    for (char flag; (flag = take(reader, "-+ 0"));) {
        if (flag == '-') field.align = '<';
        if (flag == '+' || (flag == ' ' && !field.sign)) field.sign = flag;
        zeros |= flag == '0';
    }
    field.width = take_number(run, reader);
    field.precision = take(reader, ".") ? take_number(run, reader) : -1;
    field.type = take(reader, "srdioxXeEfFgG");
    if (!field.type) run_fail(run, "this %% format is not supported");
    if (field.type == 's' || field.type == 'r') {
        value = convert(run, value, field.type);
        field.type = 's';
    } else if (zeros && field.align == '>') {
        field.fill = make_string("0");
        field.align = '=';
    }
    if (field.type == 'i') field.type = 'd';
    if (field.type == 'd' && value.kind == KIND_FLOAT && fabs(value.real) < 0x1p63)
        value = make_int((int64_t)value.real);
    put_field(run, value, field);
}

Value text_percent(Run *run, Value format, Value arguments) {
    Value list = arguments.kind == KIND_TUPLE ? arguments : make_items(KIND_TUPLE, &arguments, 1);
    Reader reader = {.text = format};
    size_t mark = run->out->size, used = 0;
    run_charge(run, format.size);
    for (value_print(run, take_until(&reader, "%")); take(&reader, "%");
         value_print(run, take_until(&reader, "%"))) {
        if (take(&reader, "%")) {
            run_puts(run, "%");
        } else if (take(&reader, "(")) {
            Value key = take_until(&reader, ")");
            const Value *value = arguments.kind == KIND_DICT ? dict_find(run, arguments, key) : NULL;
            if (!value || !take(&reader, ")")) run_fail(run, "the format lacks '%.*s'", QUOTED(key));
            put_percent_field(run, &reader, *value);
        } else {
            if (used == list.size) run_fail(run, "the format has too few arguments");
            put_percent_field(run, &reader, list.items[used++]);
        }
    }
    /* Python lets what has keys or indices go unused. */
    bool optional =
        arguments.kind == KIND_DICT || arguments.kind == KIND_LIST || arguments.kind == KIND_UNDEFINED;
    if (used < list.size && !optional) run_fail(run, "the format has too many arguments");
    return text_since(run, mark);
}

static void put_brace_field(Run *run, Value specification, Value value) {
    if (specification.size == 0) {
        value_print(run, value);
        return;
    }
    Field field = {.fill = make_string(" ")};
    Reader reader = {specification, text_offset(run, specification, 1)};
    if ((field.align = take(&reader, "<>^="))) {
        field.fill = text_part(specification, 0, reader.at - 1);
    } else {
        reader.at = 0;
        field.align = take(&reader, "<>^=");
    }
    bool has_fill = reader.at > 1;
    field.sign = take(&reader, "+ ");
    if (!has_fill && take(&reader, "0")) {
        field.fill = make_string("0");
        if (!field.align && is_number(value)) field.align = '=';
    }
    field.width = take_number(run, &reader);
    field.precision = take(&reader, ".") ? take_number(run, &reader) : -1;
    field.type = take(&reader, "sdoxXeEfFgG%");
    if (!field.type) field.type = is_integer(value) ? 'd' : value.kind == KIND_FLOAT ? 'r' : 's';
    if (reader.at < specification.size)
        run_fail(run, "the format '%.*s' is not supported", QUOTED(specification));
    put_field(run, value, field);
}

Value text_format(Run *run, Value format, Value positional, Value named) {
    Reader reader = {.text = format};
    size_t mark = run->out->size, next = 0;
    run_charge(run, format.size);
    for (;;) {
        value_print(run, take_until(&reader, "{}"));
        char brace[] = {take(&reader, "{}"), 0};
        if (!*brace) return text_since(run, mark);
        if (take(&reader, brace)) {
            run_puts(run, brace);
            continue;
        }
        Reader name = {.text = take_until(&reader, "!:}")};
        size_t index = name.text.size ? (size_t)take_number(run, &name) : next++;
        const Value *found = name.at < name.text.size  ? dict_find(run, named, name.text)
                             : index < positional.size ? &positional.items[index]
                                                       : NULL;
        char conversion = take(&reader, "!") ? take(&reader, "rs") : 0;
        Value specification = take(&reader, ":") ? take_until(&reader, "}") : make_string("");
        if (*brace == '}' || !take(&reader, "}")) run_fail(run, "the braces of a format do not match");
        if (!found) run_fail(run, "the format lacks an argument for {%.*s}", QUOTED(name.text));
        put_brace_field(run, specification, conversion ? convert(run, *found, conversion) : *found);
    }
}
