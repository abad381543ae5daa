#include "chat/json_scan.h"

#include <ctype.h>
#include <string.h>

/* What comes next. White space is allowed up to AFTER_VALUE, and a number may end from AFTER_ZERO on. */
enum {
    VALUE,
    VALUE_OR_END,
    KEY,
    KEY_OR_END,
    COLON,
    AFTER_VALUE,
    STRING,
    ESCAPE,
    HEX,
    LITERAL,
    FIRST_DIGIT,
    FIRST_DECIMAL,
    EXPONENT_SIGN,
    FIRST_EXPONENT_DIGIT,
    AFTER_ZERO,
    DIGITS,
    DECIMALS,
    EXPONENT_DIGITS,
};

static Scanned move(JsonScan *scan, int state, Scanned result) {
    scan->state = state;
    return result;
}

static Scanned open_bracket(JsonScan *scan, bool is_object) {
    if (scan->depth == JSON_SCAN_MAX_DEPTH) return SCANNED_BAD;
    uint8_t *bits = &scan->is_object[scan->depth / 8], bit = (uint8_t)(1U << scan->depth % 8);
    *bits = (uint8_t)(is_object ? *bits | bit : *bits & ~bit);
    scan->depth++;
    return move(scan, is_object ? KEY_OR_END : VALUE_OR_END, SCANNED_MARK);
}

static bool in_object(const JsonScan *scan) {
    int top = scan->depth - 1;
    return scan->is_object[top / 8] >> top % 8 & 1;
}

static Scanned after_value(JsonScan *scan, char byte) {
    if (is_space(byte)) return move(scan, AFTER_VALUE, SCANNED_SPACE);
    if (!scan->depth) return SCANNED_BAD;
    if (byte == ',') return move(scan, in_object(scan) ? KEY : VALUE, SCANNED_MARK);
    if (byte != (in_object(scan) ? '}' : ']')) return SCANNED_BAD;
    scan->depth--;
    return move(scan, AFTER_VALUE, SCANNED_MARK);
}

static Scanned in_number(JsonScan *scan, char byte) {
    int state = scan->state;
    bool is_whole_part = state == AFTER_ZERO || state == DIGITS;
    if (byte >= '0' && byte <= '9' && state != AFTER_ZERO) {
        if (state == FIRST_DIGIT) return move(scan, byte == '0' ? AFTER_ZERO : DIGITS, SCANNED_SCALAR);
        if (state == DIGITS) return SCANNED_SCALAR;
        return move(scan, state == FIRST_DECIMAL || state == DECIMALS ? DECIMALS : EXPONENT_DIGITS,
                    SCANNED_SCALAR);
    }
    if (byte == '.' && is_whole_part) return move(scan, FIRST_DECIMAL, SCANNED_SCALAR);
    if ((byte == 'e' || byte == 'E') && (is_whole_part || state == DECIMALS))
        return move(scan, EXPONENT_SIGN, SCANNED_SCALAR);
    if ((byte == '+' || byte == '-') && state == EXPONENT_SIGN)
        return move(scan, FIRST_EXPONENT_DIGIT, SCANNED_SCALAR);
    return state >= AFTER_ZERO ? after_value(scan, byte) : SCANNED_BAD;
}

static Scanned start_value(JsonScan *scan, char byte) {
    scan->in_key = false;
    if (byte == '{' || byte == '[') return open_bracket(scan, byte == '{');
    if (byte == '"') return move(scan, STRING, SCANNED_SCALAR);
    scan->literal = byte == 't' ? "rue" : byte == 'f' ? "alse" : byte == 'n' ? "ull" : NULL;
    if (scan->literal) return move(scan, LITERAL, SCANNED_SCALAR);
    scan->state = FIRST_DIGIT;
    return byte == '-' ? SCANNED_SCALAR : in_number(scan, byte);
}

static Scanned start_key(JsonScan *scan, char byte) {
    scan->in_key = true;
    return byte == '"' ? move(scan, STRING, SCANNED_SCALAR) : SCANNED_BAD;
}

static Scanned in_string(JsonScan *scan, char byte) {
    if (scan->state == HEX)
        return isxdigit((unsigned char)byte) ? move(scan, --scan->hex_digits ? HEX : STRING, SCANNED_SCALAR)
                                             : SCANNED_BAD;
    if (scan->state == ESCAPE) {
        scan->hex_digits = 4;
        return byte && strchr("\"\\/bfnrtu", byte) ? move(scan, byte == 'u' ? HEX : STRING, SCANNED_SCALAR)
                                                   : SCANNED_BAD;
    }
    if (byte == '"') return move(scan, scan->in_key ? COLON : AFTER_VALUE, SCANNED_SCALAR);
    if (byte == '\\') return move(scan, ESCAPE, SCANNED_SCALAR);
    return (unsigned char)byte < ' ' ? SCANNED_CONTROL : SCANNED_SCALAR;
}

Scanned json_scan(JsonScan *scan, char byte) {
    if (scan->state <= AFTER_VALUE && is_space(byte)) return SCANNED_SPACE;
    switch (scan->state) {
    case VALUE: return start_value(scan, byte);
    case VALUE_OR_END: return byte == ']' ? after_value(scan, byte) : start_value(scan, byte);
    case KEY: return start_key(scan, byte);
    case KEY_OR_END: return byte == '}' ? after_value(scan, byte) : start_key(scan, byte);
    case COLON: return byte == ':' ? move(scan, VALUE, SCANNED_MARK) : SCANNED_BAD;
    case AFTER_VALUE: return after_value(scan, byte);
    case STRING:
    case ESCAPE:
    case HEX: return in_string(scan, byte);
    case LITERAL:
        if (byte != *scan->literal++) return SCANNED_BAD;
        return move(scan, *scan->literal ? LITERAL : AFTER_VALUE, SCANNED_SCALAR);
    default: return in_number(scan, byte);
    }
}

bool json_scan_is_whole(const JsonScan *scan) {
    return !scan->depth && (scan->state == AFTER_VALUE || scan->state >= AFTER_ZERO);
}

bool json_is_valid(const char *text, size_t size) {
    JsonScan scan = {0};
    for (size_t at = 0; at < size; at++)
        if (json_scan(&scan, text[at]) >= SCANNED_CONTROL) return false;
    return json_scan_is_whole(&scan);
}

bool json_complete(Buffer *out, const char *text, size_t size) {
    JsonScan scan = {0};
    size_t kept = out->size;
    bool in_text = false;
    for (size_t at = 0; at < size; at++) {
        Scanned scanned = json_scan(&scan, text[at]);
        if (scanned == SCANNED_BAD) return false;
        if (scanned == SCANNED_CONTROL)
            json_escape(out, text + at, 1);
        else
            buffer_putc(out, text[at]);
        bool in_value = scan.state == STRING && !scan.in_key;
        if (in_value || scan.state == VALUE_OR_END || scan.state == KEY_OR_END || scan.state == AFTER_VALUE ||
            scan.state >= AFTER_ZERO) {
            kept = out->size;
            in_text = in_value;
        }
    }
    buffer_truncate(out, kept);
    if (in_text) buffer_putc(out, '"');
    for (; scan.depth; scan.depth--) buffer_putc(out, in_object(&scan) ? '}' : ']');
    return true;
}

void json_escape(Buffer *out, const char *text, size_t size) {
    static const char plain[] = "\"\\\b\f\n\r\t", escaped[] = "\"\\bfnrt";
    size_t written = 0;
    for (size_t at = 0; at < size; at++) {
        unsigned char byte = (unsigned char)text[at];
        if (byte >= ' ' && byte != '"' && byte != '\\') continue;
        buffer_append(out, text + written, at - written);
        written = at + 1;
        const char *known = memchr(plain, byte, sizeof plain - 1);
        if (known)
            buffer_append(out, (char[]){'\\', escaped[known - plain]}, 2);
        else
            buffer_printf(out, "\\u%04x", byte);
    }
    buffer_append(out, text + written, size - written);
}
