/* Text to jansson's values. jansson's own parser lacks what only Python reads, and goes byte by byte through
 * a callback, which takes 10 ms for an agent's request. */
#include <errno.h>
#include <float.h>
#include <math.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"
#include "base/utf8.h"

enum { MAX_DEPTH = 2048, WORD_BYTES = 8, HIGH_SURROGATES = 0xD800, LOW_SURROGATES = 0xDC00 };

typedef struct {
    const char *at, *end;
    const JsonShortcut *shortcut; /* or NULL */
    int depth;
    const char *fault; /* what is wrong at `at` */

    /* A stack of decoded text: the keys of the open objects, then the latest string or number. None is longer
     * than its spelling, so the size of the whole text and one word more is always enough. */
    char *top;
} Parser;

static json_t *read_value(Parser *parser);

/* Always false. */
static bool fail(Parser *parser, const char *fault) {
    parser->fault = fault;
    return false;
}

static char peek(const Parser *parser) { return parser->at < parser->end ? *parser->at : (char)0; }

static bool take(Parser *parser, char byte) {
    bool found = peek(parser) == byte;
    parser->at += found;
    return found;
}

static bool take_word(Parser *parser, const char *word) {
    size_t size = strlen(word);
    bool found = (size_t)(parser->end - parser->at) >= size && memcmp(parser->at, word, size) == 0;
    if (found) parser->at += size;
    return found;
}

static bool take_digits(Parser *parser) {
    const char *start = parser->at;
    while (peek(parser) >= '0' && peek(parser) <= '9') parser->at++;
    return parser->at > start || fail(parser, "expected a digit");
}

static void skip_space(Parser *parser) {
    while (json_is_space(peek(parser))) parser->at++;
}

/* Sets the high bit of the first byte that is a quote, a backslash, a control character or not ASCII. */
static uint64_t mark_special(uint64_t word) {
    const uint64_t ones = 0x0101010101010101;
    uint64_t quotes = word ^ ones * '"', backslashes = word ^ ones * '\\';
    return (word | (word - ones * ' ') | (quotes - ones) | (backslashes - ones)) & ones * 0x80;
}

/* Copies ASCII that stands for itself, and returns the new end of `out`. It may stop early. */
static char *copy_plain(Parser *parser, char *out) {
    const char *at = parser->at;
    uint64_t marks = 0;
    while (!marks && parser->end - at >= WORD_BYTES) {
        uint64_t word;
        memcpy(&word, at, WORD_BYTES);
        memcpy(out, &word, WORD_BYTES);
        marks = mark_special(word);
        size_t plain = marks ? (size_t)__builtin_ctzll(marks) / 8 : WORD_BYTES; /* little-endian */
        at += plain;
        out += plain;
    }
    parser->at = at;
    return out;
}

/* Takes an escape such as \u00e9, or else nothing. */
static bool take_unit(Parser *parser, uint32_t *unit) {
    enum { ESCAPE_BYTES = 6 };
    const char *at = parser->at;
    if (parser->end - at < ESCAPE_BYTES || at[0] != '\\' || at[1] != 'u') return false;
    *unit = 0;
    for (int i = 2; i < ESCAPE_BYTES; i++) {
        uint32_t digit = (uint8_t)at[i] - '0', letter = ((uint8_t)at[i] | 0x20) - 'a';
        if (digit > 9 && letter > 5) return false;
        *unit = *unit << 4 | (digit <= 9 ? digit : 10 + letter);
    }
    parser->at += ESCAPE_BYTES;
    return true;
}

static bool is_surrogate(uint32_t unit, uint32_t first) { return unit >= first && unit < first + 0x400; }

/* JavaScript cuts strings inside a surrogate pair, and JSON can spell the half that is left. */
static uint32_t join_surrogates(Parser *parser, uint32_t unit) {
    if (is_surrogate(unit, LOW_SURROGATES)) return UTF8_REPLACEMENT;
    if (!is_surrogate(unit, HIGH_SURROGATES)) return unit;
    const char *after = parser->at;
    uint32_t low;
    if (take_unit(parser, &low) && is_surrogate(low, LOW_SURROGATES))
        return 0x10000 + ((unit - HIGH_SURROGATES) << 10) + (low - LOW_SURROGATES);
    parser->at = after;
    return UTF8_REPLACEMENT;
}

/* These two write one character, and return its size; or 0 after a fault. */
static size_t read_escape(Parser *parser, char *out) {
    static const char meanings[256] = {['"'] = '"',  ['\\'] = '\\', ['/'] = '/',  ['b'] = '\b',
                                       ['f'] = '\f', ['n'] = '\n',  ['r'] = '\r', ['t'] = '\t'};
    *out = parser->end - parser->at > 1 ? meanings[(uint8_t)parser->at[1]] : (char)0;
    if (*out) {
        parser->at += 2;
        return 1;
    }
    uint32_t unit;
    if (!take_unit(parser, &unit)) return fail(parser, "a backslash starts no valid escape");
    return utf8_encode(out, join_surrogates(parser, unit));
}

static size_t read_character(Parser *parser, char *out) {
    if (parser->at == parser->end) return fail(parser, "expected a closing quote");
    uint32_t code;
    size_t size = utf8_decode(parser->at, (size_t)(parser->end - parser->at), &code);
    if (code < ' ') return fail(parser, "a control character in a string must be escaped");
    if (utf8_is_broken(parser->at, size, code)) return fail(parser, "the text is not UTF-8");
    for (size_t i = 0; i < size; i++) out[i] = *parser->at++;
    return size;
}

/* After the opening quote. It leaves `size` bytes at the top of the stack. */
static bool read_string(Parser *parser, size_t *size) {
    char *out = parser->top;
    for (;;) {
        out = copy_plain(parser, out);
        if (take(parser, '"')) break;
        size_t added = peek(parser) == '\\' ? read_escape(parser, out) : read_character(parser, out);
        if (!added) return false;
        out += added;
    }
    *size = (size_t)(out - parser->top);
    return true;
}

static json_t *read_number(Parser *parser) {
    const char *start = parser->at;
    (void)take(parser, '-');
    if (!take(parser, '0') && !take_digits(parser)) return NULL;
    const char *integer_end = parser->at;
    if (take(parser, '.') && !take_digits(parser)) return NULL;
    if (take(parser, 'e') || take(parser, 'E')) {
        if (!take(parser, '+')) (void)take(parser, '-');
        if (!take_digits(parser)) return NULL;
    }
    size_t size = (size_t)(parser->at - start);
    memcpy(parser->top, start, size);
    parser->top[size] = '\0';
    if (parser->at == integer_end) {
        errno = 0;
        json_int_t integer = strtoll(parser->top, NULL, 10);
        if (errno != ERANGE) return json_integer(integer);
    }
    double real = strtod(parser->top, NULL);
    if (isfinite(real)) return json_real(real);
    parser->at = start;
    fail(parser, "the number is too large");
    return NULL;
}

static bool take_shortcut(Parser *parser, const char *key, size_t key_size) {
    const JsonShortcut *shortcut = parser->shortcut;
    if (!shortcut || parser->depth != 1 || strlen(shortcut->key) != key_size ||
        memcmp(shortcut->key, key, key_size) != 0)
        return false;
    skip_space(parser);
    size_t taken = shortcut->read(shortcut->context, parser->at, (size_t)(parser->end - parser->at));
    parser->at += taken;
    return taken > 0;
}

static bool read_member(Parser *parser, json_t *object) {
    const char *key = parser->top;
    size_t size;
    skip_space(parser);
    if (!take(parser, '"')) return fail(parser, "expected a key in double quotes");
    if (!read_string(parser, &size)) return false;
    if (memchr(key, '\0', size)) return fail(parser, "a key cannot hold a NUL character");
    skip_space(parser);
    if (!take(parser, ':')) return fail(parser, "expected ':'");
    parser->top += size;
    json_t *value = take_shortcut(parser, key, size) ? json_null() : read_value(parser);
    parser->top -= size;
    if (value) CHECK(json_object_setn_new_nocheck(object, key, size, value) == 0);
    return value != NULL;
}

static bool read_item(Parser *parser, json_t *array) {
    json_t *value = read_value(parser);
    if (value) CHECK(json_array_append_new(array, value) == 0);
    return value != NULL;
}

/* After the opening bracket of an object or an array. */
static json_t *read_container(Parser *parser, bool is_object) {
    json_t *container = is_object ? json_object() : json_array();
    char closing = is_object ? '}' : ']';
    parser->depth++;
    skip_space(parser);
    bool ok = true, closed = take(parser, closing);
    while (ok && !closed) {
        ok = is_object ? read_member(parser, container) : read_item(parser, container);
        if (!ok) break;
        skip_space(parser);
        closed = take(parser, closing);
        ok = closed || take(parser, ',') ||
             fail(parser, is_object ? "expected ',' or '}'" : "expected ',' or ']'");
    }
    parser->depth--;
    if (!ok) json_decref(container);
    return ok ? container : NULL;
}

static json_t *read_value(Parser *parser) {
    skip_space(parser);
    if (parser->depth == MAX_DEPTH) {
        fail(parser, "maximum parsing depth reached");
        return NULL;
    }
    size_t size;
    if (take(parser, '"')) return read_string(parser, &size) ? json_stringn_nocheck(parser->top, size) : NULL;
    if (take(parser, '{')) return read_container(parser, true);
    if (take(parser, '[')) return read_container(parser, false);
    if (take_word(parser, "true")) return json_true();
    if (take_word(parser, "false")) return json_false();
    if (take_word(parser, "null") || take_word(parser, "NaN")) return json_null();
    if (take_word(parser, "Infinity")) return json_real(DBL_MAX);
    if (take_word(parser, "-Infinity")) return json_real(-DBL_MAX);
    if (peek(parser) == '-' || (peek(parser) >= '0' && peek(parser) <= '9')) return read_number(parser);
    fail(parser, "expected a value");
    return NULL;
}

static void describe_fault(const Parser *parser, const char *text, Error *error) {
    enum { MOST_SHOWN = 12 };
    size_t line = 1, column = 1;
    for (const char *at = text; at < parser->at; at++) {
        line += *at == '\n';
        column = *at == '\n' ? 1 : column + ((*at & 0xC0) != 0x80);
    }
    int shown = 0;
    while (shown < MIN(parser->end - parser->at, MOST_SHOWN) && parser->at[shown] > ' ' &&
           parser->at[shown] < 0x7F)
        shown++;
    char place[MOST_SHOWN + 16] = "";
    if (shown) snprintf(place, sizeof place, " near '%.*s'", shown, parser->at);
    error_format(error, "invalid JSON at line %zu, column %zu: %s%s", line, column, parser->fault,
                 parser->at == parser->end ? ", but the text ends" : place);
}

json_t *json_read_with(const char *text, size_t size, const JsonShortcut *shortcut, Error *error) {
    if (!size) text = "";
    char *stack = xmalloc(size + WORD_BYTES);
    Parser parser = {text, text + size, shortcut, .top = stack};
    json_t *value = read_value(&parser);
    free(stack);
    if (value) skip_space(&parser);
    if (value && parser.at == parser.end) return value;
    if (value) fail(&parser, "expected the end of the text");
    CHECK(parser.fault); /* or jansson is out of memory */
    json_decref(value);
    describe_fault(&parser, text, error);
    return NULL;
}

json_t *json_read_text(const char *text, size_t size, Error *error) {
    return json_read_with(text, size, NULL, error);
}
