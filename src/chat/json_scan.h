/* Checks JSON a byte at a time, building nothing, and escapes text that comes in pieces. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"

enum { JSON_SCAN_MAX_DEPTH = 512 };

/* Zeroed, it expects one value. */
typedef struct {
    int depth; /* open objects and arrays */

    int state;
    bool in_key;
    int hex_digits;      /* that a \u still needs */
    const char *literal; /* the rest of true, false or null */
    uint8_t is_object[JSON_SCAN_MAX_DEPTH / 8];
} JsonScan;

typedef enum {
    SCANNED_SPACE,   /* between tokens */
    SCANNED_MARK,    /* a bracket, a comma or a colon */
    SCANNED_SCALAR,  /* part of a string, a number or a literal */
    SCANNED_CONTROL, /* inside a string, where it should have been escaped; the scan can go on */
    SCANNED_BAD,     /* the scan is over */
} Scanned;

Scanned json_scan(JsonScan *scan, char byte);

/* Whether the bytes so far are one whole value. */
bool json_scan_is_whole(const JsonScan *scan);

/* Whether the text is one whole value by JSON's grammar, which also allows half a surrogate pair. */
bool json_is_valid(const char *text, size_t size);

/* Appends the value that unfinished JSON was becoming: its open string and brackets are closed, and a member
 * without a value is dropped. False if the text is wrong rather than unfinished. */
bool json_complete(Buffer *out, const char *text, size_t size);

/* Appends the inside of a JSON string. The text may start or end inside a character. */
void json_escape(Buffer *out, const char *text, size_t size);

static inline bool is_space(char byte) { return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r'; }
