#include "jinja/text.h"

#include <utf8proc.h>

#include "base/memory.h"
#include "jinja/jinja.h"

static bool in_categories(uint32_t code, utf8proc_category_t first, utf8proc_category_t last) {
    utf8proc_category_t category = utf8proc_category((int32_t)code);
    return category >= first && category <= last;
}

bool code_is_space(uint32_t code) {
    if (code < 0x80) return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ');
    return code == 0x85 || in_categories(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool code_is_letter(uint32_t code) { return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO); }

bool code_is_digit(uint32_t code) { return utf8proc_category((int32_t)code) == UTF8PROC_CATEGORY_ND; }

bool code_is_printable(uint32_t code) {
    return code == ' ' || in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

static bool is_cased(uint32_t code) {
    return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT);
}

static bool continues(char byte) { return (byte & 0xC0) == 0x80; }

/* Steps back over the character before `*at`, and returns it. */
static uint32_t text_previous(Value text, size_t *at) {
    do --*at;
    while (*at && continues(text.text[*at]));
    size_t start = *at;
    return text_next(text, &start);
}

size_t text_length(Run *run, Value text) {
    run_charge(run, text.size / 8);
    size_t length = 0;
    for (size_t at = 0; at < text.size; at++) length += !continues(text.text[at]);
    return length;
}

size_t text_offset(Run *run, Value text, size_t characters) {
    size_t at = 0;
    while (at < text.size && (continues(text.text[at]) || characters--)) at++;
    run_charge(run, at / 8);
    return at;
}

Value text_characters(Run *run, Value text) {
    List characters = {.capacity = text_length(run, text)};
    characters.items = run_allocate(run, characters.capacity, sizeof(Value));
    for (size_t at = 0, start = 0; at < text.size; start = at) {
        text_next(text, &at);
        list_add(run, &characters, with_trust(make_text(text.text + start, at - start), text.trust));
    }
    return list_value(&characters);
}

int64_t text_find(Run *run, Value text, Value part, size_t start) {
    const char *found = memmem(text.text + start, text.size - start, part.text, part.size);
    run_charge_bytes(run, (found ? (size_t)(found - text.text) + part.size : text.size) - start);
    return found ? found - text.text : -1;
}

int64_t text_find_last(Run *run, Value text, Value part) {
    for (int64_t at = (int64_t)text.size - part.size; at >= 0; at--) {
        run_charge_bytes(run, part.size);
        if (memcmp(text.text + at, part.text, part.size) == 0) return at;
    }
    return -1;
}

static bool is_stripped(Run *run, uint32_t code, Value characters) {
    run_charge(run, 1 + characters.size);
    if (!is_given(characters)) return code_is_space(code);
    for (size_t at = 0; at < characters.size;)
        if (text_next(characters, &at) == code) return true;
    return false;
}

Value text_strip(Run *run, Value text, Value characters, Side side) {
    if (is_given(characters)) need_string(run, characters);
    size_t start = 0, end = text.size;
    if (side & SIDE_LEFT)
        for (size_t at = 0; at < end && is_stripped(run, text_next(text, &at), characters);) start = at;
    if (side & SIDE_RIGHT)
        for (size_t at = end; at > start && is_stripped(run, text_previous(text, &at), characters);) end = at;
    return text_part(text, start, MAX(start, end));
}

size_t jinja_trimmed_size(const char *text, size_t size) {
    for (size_t at = size; at && code_is_space(text_previous(make_text(text, size), &at));) size = at;
    return size;
}

/* The offset of the white space nearest to one end, or -1. From the right, it is the offset behind it. */
static int64_t find_space(Run *run, Value text, Side from) {
    for (size_t done = 0, at = from == SIDE_LEFT ? 0 : text.size; done < text.size;) {
        size_t before = at;
        run_charge(run, 1);
        if (code_is_space(from == SIDE_LEFT ? text_next(text, &at) : text_previous(text, &at)))
            return (int64_t)before;
        done = from == SIDE_LEFT ? at : text.size - at;
    }
    return -1;
}

Value text_split(Run *run, Value text, Value separator, int64_t limit, Side from) {
    bool by_space = !is_given(separator);
    if (!by_space && need_string(run, separator).size == 0) run_fail(run, "the separator is empty");
    List parts = {0};
    for (;;) {
        if (by_space) text = text_strip(run, text, make_none(), from);
        int64_t at = (int64_t)parts.count == limit ? -1
                     : by_space                    ? find_space(run, text, from)
                     : from == SIDE_LEFT           ? text_find(run, text, separator, 0)
                                                   : text_find_last(run, text, separator);
        if (at < 0) break;
        Value left = text_part(text, 0, at), right = text_part(text, at + separator.size, text.size);
        list_add(run, &parts, from == SIDE_LEFT ? left : right);
        text = from == SIDE_LEFT ? right : left;
    }
    if (text.size || !by_space) list_add(run, &parts, text);
    if (from == SIDE_LEFT) return list_value(&parts);
    return value_slice(run, list_value(&parts), make_none(), make_none(), make_int(-1));
}

static bool ends_line(uint32_t code) {
    return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

Value text_lines(Run *run, Value text, bool keep_ends) {
    List lines = {0};
    size_t start = 0;
    run_charge(run, text.size / 2);
    for (size_t at = 0; at < text.size;) {
        size_t end = at;
        uint32_t code = text_next(text, &at);
        if (!ends_line(code)) continue;
        if (code == '\r' && at < text.size && text.text[at] == '\n') at++;
        list_add(run, &lines, text_part(text, start, keep_ends ? at : end));
        start = at;
    }
    if (start < text.size) list_add(run, &lines, text_part(text, start, text.size));
    return list_value(&lines);
}

Value text_replace(Run *run, Value text, Value old, Value new, int64_t limit) {
    size_t mark = run->out->size, written = 0, from = 0;
    for (int64_t done = 0, at; done != limit && (at = text_find(run, text, old, from)) >= 0; done++) {
        run_put_text(run, text_part(text, written, at));
        run_put_text(run, new);
        written = from = at + old.size;
        if (old.size) continue;
        if (from == text.size) break;
        text_next(text, &from); /* The empty string is found between all characters. */
    }
    run_put_text(run, text_part(text, written, text.size));
    return text_since(run, mark);
}

/* Letters such as the sharp s have no single capital; their case folding gives the spelling. */
static void put_capital(Run *run, uint32_t code, bool title) {
    int32_t parts[4] = {(int32_t)code};
    utf8proc_ssize_t count = 1;
    if (code >= 0x80 && utf8proc_category(parts[0]) == UTF8PROC_CATEGORY_LL)
        count = utf8proc_decompose_char(parts[0], parts, COUNT_OF(parts), UTF8PROC_CASEFOLD, NULL);
    if (count == 1) parts[0] = (int32_t)code;
    for (int i = 0; i < count; i++)
        run_put_code(run, !title ? utf8proc_toupper(parts[i]) : i ? parts[i] : utf8proc_totitle(parts[i]));
}

Value text_change_case(Run *run, Value text, Case to) {
    enum { DOTTED_I = 0x130, SIGMA = 0x3A3, FINAL_SIGMA = 0x3C2 };
    size_t mark = run->out->size;
    bool in_word = false;
    for (size_t at = 0; at < text.size;) {
        bool first = at == 0;
        uint32_t code = text_next(text, &at);
        size_t next = at;
        if (to == CASE_UPPER || (to == CASE_CAPITALIZE && first) || (to == CASE_TITLE && !in_word))
            put_capital(run, code, to != CASE_UPPER);
        else if (code == DOTTED_I)
            run_puts(run, "i\xCC\x87");
        else if (code == SIGMA && in_word && (at == text.size || !is_cased(text_next(text, &next))))
            run_put_code(run, FINAL_SIGMA);
        else
            run_put_code(run, utf8proc_tolower((int32_t)code));
        in_word = is_cased(code);
    }
    Value changed = with_trust(text_since(run, mark), trust_least(text));
    changed.markup = text.markup;
    return changed;
}

bool text_has_case(Run *run, Value text, Case wanted) {
    utf8proc_category_t category = wanted == CASE_LOWER ? UTF8PROC_CATEGORY_LL : UTF8PROC_CATEGORY_LU;
    bool found = false;
    run_charge(run, text.size);
    for (size_t at = 0; at < text.size;) {
        uint32_t code = text_next(text, &at);
        if (!is_cased(code)) continue;
        if (!in_categories(code, category, category)) return false;
        found = true;
    }
    return found;
}

Value text_pad(Run *run, Value text, int64_t width, Value fill, Side side) {
    if (text_length(run, need_string(run, fill)) != 1) run_fail(run, "the filling must be one character");
    int64_t length = (int64_t)text_length(run, text);
    if (width <= length) return text;
    int64_t gap = width - length;
    int64_t left = side == SIDE_LEFT ? gap : side == SIDE_RIGHT ? 0 : gap / 2 + (gap & width & 1);
    text = value_concatenate(run, value_operate(run, OP_MULTIPLY, fill, make_int(left)), text);
    return value_concatenate(run, text, value_operate(run, OP_MULTIPLY, fill, make_int(gap - left)));
}
