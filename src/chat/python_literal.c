/* Recursive descent that writes JSON as it goes. The JSON scanner then refuses keys that are no strings. */
#include "chat/python_literal.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "chat/json_scan.h"

typedef struct {
    const char *at, *end;
    Buffer *out;
    int depth; /* open brackets */
} Source;

/* Appends the character that from `least` to `most` digits name. */
static bool read_code(Source *source, int base, size_t least, size_t most, Buffer *string) {
    char digits[9] = {0};
    size_t count = 0;
    for (; count < most && source->at < source->end; count++) {
        char byte = *source->at;
        if (base == 8 ? byte < '0' || byte > '7' : !isxdigit((unsigned char)byte)) break;
        digits[count] = *source->at++;
    }
    unsigned long code = strtoul(digits, NULL, base);
    if (count < least || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) return false;
    utf8_append(string, (uint32_t)code);
    return true;
}

/* After the backslash, which Python keeps before a character that it does not know. */
static bool read_escape(Source *source, Buffer *string) {
    static const char written[] = "\\'\"abfnrtv", meant[] = "\\'\"\a\b\f\n\r\t\v";
    if (source->at == source->end) return false;
    if (*source->at >= '0' && *source->at <= '7') return read_code(source, 8, 1, 3, string);
    char byte = *source->at++;
    size_t digits = byte == 'x' ? 2 : byte == 'u' ? 4 : byte == 'U' ? 8 : 0;
    if (digits) return read_code(source, 16, digits, digits, string);
    const char *known = memchr(written, byte, sizeof written - 1);
    if (known)
        buffer_putc(string, meant[known - written]);
    else if (byte != '\n')
        buffer_append(string, source->at - 2, 2);
    return true;
}

static bool read_string(Source *source) {
    char quote = *source->at++;
    Buffer string = {0};
    bool ok = true;
    while (ok && source->at < source->end && *source->at != quote) {
        char byte = *source->at++;
        if (byte == '\\')
            ok = read_escape(source, &string);
        else
            buffer_putc(&string, byte);
    }
    ok = ok && source->at < source->end;
    source->at += ok;
    buffer_putc(source->out, '"');
    json_escape(source->out, buffer_text(&string), string.size);
    buffer_putc(source->out, '"');
    buffer_free(&string);
    return ok;
}

/* The spellings that JSON lacks, such as +1, 0x1F, .5 and 5. */
static bool write_number(Buffer *out, const char *word) {
    const char *digits = word + (*word == '+' || *word == '-');
    if (!isdigit((unsigned char)*digits) && *digits != '.') return false;
    int prefix = *digits == '0' ? tolower((unsigned char)digits[1]) : 0;
    int base = prefix == 'x' ? 16 : prefix == 'o' ? 8 : prefix == 'b' ? 2 : 10;
    char *end;
    if (base == 10 && strpbrk(digits, ".eE")) {
        double value = strtod(word, &end);
        if (*end || !isfinite(value)) return false;
        json_format_double(out, value);
        return true;
    }
    if (base != 10) digits += 2;
    errno = 0;
    unsigned long long value = strtoull(digits, &end, base);
    buffer_printf(out, "%s%llu", *word == '-' ? "-" : "", value);
    return isxdigit((unsigned char)*digits) && !*end && !errno && !isdigit(prefix);
}

static bool is_in_word(char byte) { return isalnum((unsigned char)byte) || (byte && strchr("+-._", byte)); }

static bool read_word(Source *source) {
    static const char *const names[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    Buffer word = {0};
    for (; source->at < source->end && is_in_word(*source->at); source->at++) {
        bool groups_digits = *source->at == '_' && word.size && isdigit((unsigned char)source->at[-1]);
        if (!groups_digits) buffer_putc(&word, *source->at);
    }
    const char *text = buffer_text(&word);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcmp(text, names[i][0]) == 0) text = names[i][1];
    bool ok = json_is_valid(text, strlen(text));
    if (ok)
        buffer_puts(source->out, text);
    else
        ok = write_number(source->out, text);
    buffer_free(&word);
    return ok;
}

static void skip_space(Source *source) {
    while (source->at < source->end && is_space(*source->at)) source->at++;
}

/* Whether `mark` comes next, after any space. If so, it is passed. */
static bool take(Source *source, char mark) {
    skip_space(source);
    bool found = source->at < source->end && *source->at == mark;
    source->at += found;
    return found;
}

static bool read_value(Source *source);

static bool read_member(Source *source) {
    if (!read_value(source) || !take(source, ':')) return false;
    buffer_putc(source->out, ':');
    return read_value(source);
}

/* Reads up to and with `close`. A comma may follow the last item. */
static bool read_items(Source *source, bool (*read_item)(Source *), char close, bool *has_comma) {
    *has_comma = false;
    while (!take(source, close)) {
        if (*has_comma) buffer_putc(source->out, ',');
        if (!read_item(source)) return false;
        if (!take(source, ',')) return take(source, close);
        *has_comma = true;
    }
    return true;
}

/* After the opening bracket. */
static bool read_brackets(Source *source, char close) {
    if (source->depth == JSON_SCAN_MAX_DEPTH) return false;
    Buffer *out = source->out;
    bool is_dict = close == '}', has_comma;
    buffer_putc(out, is_dict ? '{' : '[');
    size_t items_at = out->size;

    source->depth++;
    if (!read_items(source, is_dict ? read_member : read_value, close, &has_comma)) return false;
    source->depth--;

    bool only_groups = close == ')' && !has_comma && out->size > items_at;
    if (only_groups) {
        memmove(out->data + items_at - 1, out->data + items_at, out->size - items_at);
        buffer_truncate(out, out->size - 1);
    } else {
        buffer_putc(out, is_dict ? '}' : ']');
    }
    return true;
}

static bool read_value(Source *source) {
    if (take(source, '[')) return read_brackets(source, ']');
    if (take(source, '(')) return read_brackets(source, ')');
    if (take(source, '{')) return read_brackets(source, '}');
    if (source->at == source->end) return false;
    return *source->at == '"' || *source->at == '\'' ? read_string(source) : read_word(source);
}

bool python_literal_to_json(Buffer *out, const char *text, size_t size) {
    Source source = {.at = text, .end = text + size, .out = out};
    size_t start = out->size;
    if (!read_value(&source)) return false;
    skip_space(&source);
    return source.at == source.end && json_is_valid(buffer_text(out) + start, out->size - start);
}
