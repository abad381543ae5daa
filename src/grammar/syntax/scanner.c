#include "grammar/syntax/scanner.h"

#include <ctype.h>
#include <string.h>

#include "base/memory.h"
#include "base/utf8.h"

void scan_fail(Scanner *scanner, const char *fault) {
    if (scanner->fault) return;
    scanner->fault = fault;
    scanner->fault_offset = scanner->at - scanner->start;
    scanner->at = scanner->end;
}

int scan_peek(const Scanner *scanner) {
    return scanner->at < scanner->end ? (unsigned char)*scanner->at : -1;
}

bool scan_take(Scanner *scanner, const char *text) {
    size_t size = strlen(text);
    if ((size_t)(scanner->end - scanner->at) < size || memcmp(scanner->at, text, size) != 0) return false;
    scanner->at += size;
    return true;
}

uint32_t scan_character(Scanner *scanner) {
    uint32_t code = 0;
    if (scanner->at == scanner->end)
        scan_fail(scanner, "it ends too early");
    else
        scanner->at += utf8_decode(scanner->at, scanner->end - scanner->at, &code);
    return code;
}

bool scan_number(Scanner *scanner, uint32_t *number) {
    if (!isdigit(scan_peek(scanner))) return false;
    uint64_t value = 0;
    for (; isdigit(scan_peek(scanner)); scanner->at++)
        value = MIN(value * 10 + (*scanner->at - '0'), UNBOUNDED);
    *number = (uint32_t)value;
    return true;
}

bool scan_counts(Scanner *scanner, uint32_t *min, uint32_t *max) {
    Scanner ahead = *scanner;
    if (!scan_take(&ahead, "{")) return false;
    *min = 0;
    bool has_min = scan_number(&ahead, min), has_max = false;
    *max = *min;
    if (scan_take(&ahead, ",")) {
        while (scan_take(&ahead, " ")) continue;
        *max = UNBOUNDED;
        has_max = scan_number(&ahead, max);
    }
    if (!(has_min || has_max) || !scan_take(&ahead, "}")) return false;
    *scanner = ahead;
    if (*min > *max) scan_fail(scanner, "a count has its larger number first");
    return true;
}
