#include "base/json.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "base/utf8.h"

static void break_line(JsonWriter *json) {
    if (!json->style.indent) return;
    buffer_putc(json->out, '\n');
    for (int i = 0; i < json->depth; i++) buffer_puts(json->out, json->style.indent);
}

static void separate(JsonWriter *json) {
    if (json->depth == 0) return;
    if (json->after_item)
        buffer_puts(json->out, json->style.item_separator ? json->style.item_separator : ",");
    break_line(json);
}

static void begin_value(JsonWriter *json, const char *key) {
    if (key) json_write_key(json, key, strlen(key));
    if (!json->after_key) separate(json);
    json->after_key = false;
    json->after_item = true;
}

static void begin_container(JsonWriter *json, const char *key, char bracket) {
    begin_value(json, key);
    buffer_putc(json->out, bracket);
    json->depth++;
    json->after_item = false;
}

static void end_container(JsonWriter *json, char bracket) {
    CHECK(json->depth > 0 && !json->after_key);
    json->depth--;
    if (json->after_item) break_line(json);
    buffer_putc(json->out, bracket);
    json->after_item = true;
}

void json_begin_object(JsonWriter *json, const char *key) { begin_container(json, key, '{'); }

void json_end_object(JsonWriter *json) { end_container(json, '}'); }

void json_begin_array(JsonWriter *json, const char *key) { begin_container(json, key, '['); }

void json_end_array(JsonWriter *json) { end_container(json, ']'); }

static void put_unit(Buffer *out, uint32_t unit) {
    char text[6] = {'\\', 'u'};
    for (int i = 0; i < 4; i++) text[2 + i] = "0123456789abcdef"[(unit >> (12 - 4 * i)) & 15];
    buffer_append(out, text, sizeof text);
}

static void put_escape(Buffer *out, uint32_t code) {
    switch (code) {
    case '"': buffer_puts(out, "\\\""); return;
    case '\\': buffer_puts(out, "\\\\"); return;
    case '\b': buffer_puts(out, "\\b"); return;
    case '\f': buffer_puts(out, "\\f"); return;
    case '\n': buffer_puts(out, "\\n"); return;
    case '\r': buffer_puts(out, "\\r"); return;
    case '\t': buffer_puts(out, "\\t"); return;
    default:
        if (code > 0xFFFF) put_unit(out, 0xD800 + ((code - 0x10000) >> 10));
        put_unit(out, code > 0xFFFF ? 0xDC00 + (code & 0x3FF) : code);
    }
}

static void put_quoted(JsonWriter *json, const char *text, size_t size) {
    Buffer *out = json->out;
    buffer_putc(out, '"');
    size_t written = 0;
    for (size_t at = 0; at < size;) {
        uint32_t code = (unsigned char)text[at];
        if (code >= 0x20 && code < 0x7F && code != '"' && code != '\\') {
            at++;
            continue;
        }
        size_t length = utf8_decode(text + at, size - at, &code);
        bool escaped = code < 0x7F || json->style.ensure_ascii;
        if (escaped || code == UTF8_REPLACEMENT) {
            buffer_append(out, text + written, at - written);
            (escaped ? put_escape : utf8_append)(out, code);
            written = at + length;
        }
        at += length;
    }
    if (written < size) buffer_append(out, text + written, size - written);
    buffer_putc(out, '"');
}

void json_write_key(JsonWriter *json, const char *key, size_t size) {
    CHECK(json->depth > 0 && !json->after_key);
    separate(json);
    put_quoted(json, key, size);
    buffer_puts(json->out, json->style.key_separator ? json->style.key_separator : ":");
    json->after_key = true;
}

void json_write_text(JsonWriter *json, const char *key, const char *text, size_t size) {
    begin_value(json, key);
    put_quoted(json, text, size);
}

void json_write_string(JsonWriter *json, const char *key, const char *text) {
    if (text)
        json_write_text(json, key, text, strlen(text));
    else
        json_write_null(json, key);
}

void json_write_null(JsonWriter *json, const char *key) {
    begin_value(json, key);
    buffer_puts(json->out, "null");
}

void json_write_raw(JsonWriter *json, const char *key, const char *value) {
    begin_value(json, key);
    buffer_puts(json->out, value);
}

void json_write_bool(JsonWriter *json, const char *key, bool value) {
    begin_value(json, key);
    buffer_puts(json->out, value ? "true" : "false");
}

void json_write_int(JsonWriter *json, const char *key, int64_t value) {
    char text[24], *end = text + sizeof text, *at = end;
    uint64_t rest = value < 0 ? -(uint64_t)value : (uint64_t)value;
    do *--at = (char)('0' + rest % 10);
    while (rest /= 10);
    if (value < 0) *--at = '-';
    begin_value(json, key);
    buffer_append(json->out, at, (size_t)(end - at));
}

typedef struct {
    unsigned long long digits;
    int exponent; /* the value is digits * 10^exponent */
} Decimal;

static bool reads_back(Decimal decimal, double value, bool single) {
    char text[40];
    snprintf(text, sizeof text, "%llue%d", decimal.digits, decimal.exponent);
    return (single ? strtof(text, NULL) : strtod(text, NULL)) == value;
}

static Decimal shortest_decimal(double value, bool single) {
    /* Up to DIG digits survive the trip through a normal number, so a shorter spelling shows there as
     * trailing zeros. */
    int count = value < (single ? FLT_MIN : DBL_MIN) ? 1 : single ? FLT_DIG : DBL_DIG, unused;
    bool power_of_two = frexp(value, &unused) == 0.5;
    for (;; count++) {
        char text[40], *at = text;
        snprintf(text, sizeof text, "%.*e", count - 1, value);
        Decimal decimal = {0};
        for (; *at != 'e'; at++)
            if (*at >= '0') decimal.digits = decimal.digits * 10 + (unsigned)(*at - '0');
        decimal.exponent = (int)strtol(at + 1, NULL, 10) - (count - 1);
        if (reads_back(decimal, value, single)) return decimal;
        /* Above a power of two the gap to the next number is twice as wide. */
        decimal.digits++;
        if (power_of_two && reads_back(decimal, value, single)) return decimal;
    }
}

static void format_real(Buffer *out, double value, bool single) {
    CHECK(isfinite(value));
    if (signbit(value)) buffer_putc(out, '-');
    Decimal decimal = shortest_decimal(fabs(value), single);
    char digits[24];
    int count = snprintf(digits, sizeof digits, "%llu", decimal.digits);
    int point = count + decimal.exponent; /* digits before the decimal point */
    while (count > 1 && digits[count - 1] == '0') digits[--count] = 0;
    if (point > 16 || point < -3)
        buffer_printf(out, "%c%s%se%+03d", digits[0], count > 1 ? "." : "", digits + 1, point - 1);
    else if (point <= 0)
        buffer_printf(out, "0.%.*s%s", -point, "000", digits);
    else if (point < count)
        buffer_printf(out, "%.*s.%s", point, digits, digits + point);
    else
        buffer_printf(out, "%s%.*s.0", digits, point - count, "0000000000000000");
}

void json_format_double(Buffer *out, double value) { format_real(out, value, false); }

static void write_real(JsonWriter *json, const char *key, double value, bool single) {
    begin_value(json, key);
    if (isfinite(value))
        format_real(json->out, value, single);
    else if (!json->style.allow_nan)
        buffer_puts(json->out, "null");
    else if (isnan(value))
        buffer_puts(json->out, "NaN");
    else
        buffer_puts(json->out, value < 0 ? "-Infinity" : "Infinity");
}

void json_write_float(JsonWriter *json, const char *key, float value) { write_real(json, key, value, true); }

void json_write_double(JsonWriter *json, const char *key, double value) {
    write_real(json, key, value, false);
}

typedef struct {
    const char *key;
    const json_t *value;
} Member;

static int compare_members(const void *a, const void *b) {
    return strcmp(((const Member *)a)->key, ((const Member *)b)->key);
}

static void write_members(JsonWriter *json, const json_t *object) {
    Member *members = xcalloc(json_object_size(object), sizeof *members);
    size_t count = 0;
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)object, key, value) members[count++] = (Member){key, value};
    if (json->style.sort_keys) qsort(members, count, sizeof *members, compare_members);
    for (size_t i = 0; i < count; i++) json_write_value(json, members[i].key, members[i].value);
    free(members);
}

void json_write_value(JsonWriter *json, const char *key, const json_t *value) {
    switch (value ? json_typeof(value) : JSON_NULL) {
    case JSON_OBJECT:
        json_begin_object(json, key);
        write_members(json, value);
        json_end_object(json);
        break;
    case JSON_ARRAY:
        json_begin_array(json, key);
        for (size_t i = 0; i < json_array_size(value); i++)
            json_write_value(json, NULL, json_array_get(value, i));
        json_end_array(json);
        break;
    case JSON_STRING: json_write_text(json, key, json_string_value(value), json_string_length(value)); break;
    case JSON_INTEGER: json_write_int(json, key, json_integer_value(value)); break;
    case JSON_REAL: json_write_double(json, key, json_real_value(value)); break;
    case JSON_TRUE:
    case JSON_FALSE: json_write_bool(json, key, json_is_true(value)); break;
    case JSON_NULL: json_write_null(json, key); break;
    }
}
