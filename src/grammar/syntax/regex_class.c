#include "grammar/syntax/regex_class.h"

#include <ctype.h>
#include <pthread.h>
#include <string.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "base/utf8.h"

enum {
    LAST_FOLDED = 0x58F, /* case is ignored in Latin, Greek, Cyrillic and Armenian */
    MAX_RANGES = 1 << 16,
    MAX_CATEGORY_RUNS = 8192,
};

static uint32_t scan_hex(Scanner *scanner, int least, int most) {
    uint32_t code = 0;
    int count = 0;
    for (; count < most && isxdigit(scan_peek(scanner)); count++) {
        int digit = tolower(*scanner->at++);
        code = code * 16 + (isdigit(digit) ? digit - '0' : digit - 'a' + 10);
    }
    if (count < least) scan_fail(scanner, "an escape lacks hexadecimal digits");
    if (code > LAST_CHARACTER) scan_fail(scanner, "an escape is past the last character");
    return MIN(code, LAST_CHARACTER);
}

static uint32_t scan_code(Scanner *scanner, int digits) {
    if (scan_take(scanner, "{")) {
        uint32_t code = scan_hex(scanner, 1, 6);
        if (!scan_take(scanner, "}")) scan_fail(scanner, "an escape lacks its closing brace");
        return code;
    }
    uint32_t code = scan_hex(scanner, digits, digits);
    Scanner ahead = *scanner;
    if (code >> 10 != 0xD800 >> 10 || !scan_take(&ahead, "\\u")) return code;
    uint32_t second = scan_hex(&ahead, 4, 4);
    if (second >> 10 != 0xDC00 >> 10) return code;
    *scanner = ahead;
    return 0x10000 + ((code & 0x3FF) << 10 | (second & 0x3FF));
}

uint32_t scan_escape(Scanner *scanner) {
    uint32_t letter = scan_character(scanner);
    switch (letter) {
    case 'a': return '\a';
    case 'b': return '\b';
    case 'e': return 0x1B;
    case 'f': return '\f';
    case 'n': return '\n';
    case 'r': return '\r';
    case 't': return '\t';
    case 'v': return '\v';
    case '0': return 0;
    case 'c': return scan_character(scanner) % 32;
    case 'x': return scan_code(scanner, 2);
    case 'u': return scan_code(scanner, 4);
    case 'U': return scan_code(scanner, 8);
    default:
        if (letter < 0x80 && isalnum((int)letter))
            scan_fail(scanner, isdigit((int)letter) || letter == 'k' ? "backreferences cannot be enforced"
                                                                     : "an escape is unknown");
        return letter;
    }
}

/* Where each run of characters of one general category starts. */
static uint32_t run_starts[MAX_CATEGORY_RUNS + 1];
static size_t run_count;

static void find_runs(void) {
    for (int32_t code = 0; code <= LAST_CHARACTER; code++) {
        if (code && utf8proc_category(code) == utf8proc_category((int32_t)run_starts[run_count - 1]))
            continue;
        CHECK(run_count < MAX_CATEGORY_RUNS);
        run_starts[run_count++] = code;
    }
    run_starts[run_count] = LAST_CHARACTER + 1;
}

static void scan_category(Scanner *scanner, CharSet *set) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_runs);
    bool braced = scan_take(scanner, "{");
    const char *name = scanner->at;
    size_t size = 0;
    for (; isalpha(scan_peek(scanner)) && (braced || !size); scanner->at++) size++;
    for (size_t i = 0; size && i < run_count; i++)
        if (strncmp(utf8proc_category_string((int32_t)run_starts[i]), name, size) == 0)
            char_set_add(set, run_starts[i], run_starts[i + 1] - 1);
    if (!set->count || (braced && !scan_take(scanner, "}")))
        scan_fail(scanner, "\\p takes only a general category, such as L or Nd");
}

static void add_ranges(CharSet *set, const CharRange *ranges, size_t count) {
    for (size_t i = 0; i < count; i++) char_set_add(set, ranges[i].low, ranges[i].high);
}

/* \d, \w, \s, \p and their opposites. */
static bool scan_shorthand(Scanner *scanner, CharSet *set) {
    static const CharRange word[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    static const CharRange space[] = {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680},
                                      {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F},
                                      {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
    Scanner ahead = *scanner;
    int letter = scan_take(&ahead, "\\") ? scan_peek(&ahead) : -1;
    if (letter <= 0 || !strchr("dDwWsSpP", letter)) return false;
    scanner->at += 2;
    CharSet own = {0};
    switch (tolower(letter)) {
    case 'd': char_set_add(&own, '0', '9'); break;
    case 'w': add_ranges(&own, word, COUNT_OF(word)); break;
    case 's': add_ranges(&own, space, COUNT_OF(space)); break;
    default: scan_category(scanner, &own);
    }
    if (isupper(letter)) char_set_invert(&own);
    add_ranges(set, own.ranges, own.count);
    free(own.ranges);
    return true;
}

static uint32_t scan_single(Scanner *scanner) {
    return scan_take(scanner, "\\") ? scan_escape(scanner) : scan_character(scanner);
}

static void add_cased(CharSet *set, uint32_t low, uint32_t high, bool ignore_case) {
    char_set_add(set, low, high);
    for (uint32_t code = low; ignore_case && code <= MIN(high, LAST_FOLDED); code++) {
        uint32_t lower = utf8proc_tolower((int32_t)code);
        uint32_t other = lower == code ? (uint32_t)utf8proc_toupper((int32_t)code) : lower;
        if (other != code) char_set_add(set, other, other);
    }
}

static void scan_member(Scanner *scanner, bool ignore_case, CharSet *set) {
    if (scan_shorthand(scanner, set)) return;
    Scanner ahead = *scanner;
    if (scan_take(&ahead, "[:") && islower(scan_peek(&ahead))) {
        while (islower(scan_peek(&ahead))) ahead.at++;
        if (scan_take(&ahead, ":]")) scan_fail(scanner, "POSIX classes are not supported");
    }
    uint32_t low = scan_single(scanner), high = low;
    ahead = *scanner;
    if (scan_take(&ahead, "-") && scan_peek(&ahead) != ']') {
        *scanner = ahead;
        if (scan_shorthand(scanner, set))
            char_set_add(set, '-', '-');
        else
            high = scan_single(scanner);
    }
    if (low > high) scan_fail(scanner, "a range of characters runs backwards");
    add_cased(set, low, high, ignore_case);
}

void scan_set(Scanner *scanner, bool ignore_case, CharSet *set) {
    if (scan_shorthand(scanner, set)) return;
    if (!scan_take(scanner, "[")) {
        uint32_t code = scan_single(scanner);
        add_cased(set, code, code, ignore_case);
        return;
    }
    bool inverted = scan_take(scanner, "^");
    while (!scanner->fault && !scan_take(scanner, "]")) {
        if (scan_peek(scanner) < 0) scan_fail(scanner, "a class lacks its closing bracket");
        if (set->count > MAX_RANGES) scan_fail(scanner, "a class is too large");
        scan_member(scanner, ignore_case, set);
    }
    if (inverted) char_set_invert(set);
}
