#include "text/pattern.h"

#include <ctype.h>
#include <string.h>
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/buffer.h"
#include "base/memory.h"

struct Pattern {
    pcre2_code *code;
    bool compiled_to_machine_code;
};

struct PatternScratch {
    pcre2_match_data *match;
    pcre2_match_context *context;
};

static bool refuse(const char *at, int length, Error *error) {
    return error_set(error, "the construct '%.*s' is not supported", length, at);
}

/* Translates the escape at `*cursor` and leaves the cursor on its last character. */
static bool translate_escape(const char **cursor, Buffer *out, Error *error) {
    const char *at = *cursor, *last = at + 1;
    char letter = *last;
    if (letter && strchr("pPx", letter) && at[2] == '{' && strchr(at, '}')) last = strchr(at, '}');
    int length = (int)(last + 1 - at);

    if (letter == 's' || letter == 'S') {
        /* PCRE2's \s also takes U+180E, which Unicode no longer counts as a space. */
        buffer_printf(out, "\\%c{White_Space}", letter == 's' ? 'p' : 'P');
    } else if ((letter == 'p' || letter == 'P') && length > 6) {
        /* Longer than a general category, so a script. Bare, PCRE2 adds characters that it only shares. */
        buffer_printf(out, "\\%c{sc:%.*s", letter, length - 3, at + 3);
    } else if (length > 2 || (letter && (!isalnum((uint8_t)letter) || strchr("dDfnrt", letter)))) {
        buffer_append(out, at, length);
    } else {
        return refuse(at, 2, error);
    }
    *cursor = last;
    return true;
}

static bool is_shared_group(const char *at) {
    static const char *const openings[] = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"};
    for (size_t i = 0; i < COUNT_OF(openings); i++)
        if (strncmp(at, openings[i], strlen(openings[i])) == 0) return true;
    return at[1] != '?' && at[1] != '*';
}

static bool translate(const char *source, Buffer *out, Error *error) {
    bool in_class = false;
    for (const char *at = source; *at; at++) {
        if (*at == '\\') {
            if (!translate_escape(&at, out, error)) return false;
            continue;
        }
        /* Oniguruma nests and intersects classes, reads {n,m}+ as two repeats, and knows {,m}. */
        bool differs = in_class ? *at == '[' || (*at == '&' && at[1] == '&')
                                : (*at == '}' && at[1] == '+') || (*at == '{' && at[1] == ',');
        if (differs) return refuse(at, 2, error);
        if (!in_class && *at == '(' && !is_shared_group(at)) return refuse(at, 3, error);
        if (*at == '[' || *at == ']') in_class = *at == '[';
        buffer_putc(out, *at);
    }
    return true;
}

static pcre2_code *compile(const char *source, Error *error) {
    int code;
    PCRE2_SIZE offset;
    pcre2_code *compiled = pcre2_compile((PCRE2_SPTR)source, PCRE2_ZERO_TERMINATED,
                                         PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &code, &offset, NULL);
    if (!compiled) {
        PCRE2_UCHAR reason[200];
        pcre2_get_error_message(code, reason, sizeof reason);
        error_format(error, "%s", (const char *)reason);
        return NULL;
    }
    uint32_t matches_empty;
    pcre2_pattern_info(compiled, PCRE2_INFO_MATCHEMPTY, &matches_empty);
    if (!matches_empty) return compiled;
    error_format(error, "a pattern that can match an empty text is not supported");
    pcre2_code_free(compiled);
    return NULL;
}

Pattern *pattern_open(const char *source, Error *error) {
    Buffer translated = {0};
    pcre2_code *code =
        translate(source, &translated, error) ? compile(buffer_text(&translated), error) : NULL;
    buffer_free(&translated);
    if (!code) {
        error_prepend(error, "in the pattern '%.400s'", source);
        return NULL;
    }
    Pattern *pattern = xmalloc(sizeof *pattern);
    *pattern = (Pattern){code, pcre2_jit_compile(code, PCRE2_JIT_COMPLETE) == 0};
    return pattern;
}

void pattern_close(Pattern *pattern) {
    pcre2_code_free(pattern->code);
    free(pattern);
}

PatternScratch *pattern_scratch_open(size_t text_size) {
    PatternScratch *scratch = xmalloc(sizeof *scratch);
    *scratch = (PatternScratch){pcre2_match_data_create(1, NULL), pcre2_match_context_create(NULL)};
    CHECK(scratch->match && scratch->context);
    /* One match may walk a whole run of spaces forth and back, so the default limits must grow with the text.
     */
    uint32_t limit = MIN(10000000 + 16 * (uint64_t)text_size, UINT32_MAX);
    pcre2_set_match_limit(scratch->context, limit);
    pcre2_set_depth_limit(scratch->context, limit);
    return scratch;
}

void pattern_scratch_close(PatternScratch *scratch) {
    pcre2_match_data_free(scratch->match);
    pcre2_match_context_free(scratch->context);
    free(scratch);
}

bool pattern_find(const Pattern *pattern, const char *text, size_t size, size_t from, PatternScratch *scratch,
                  size_t *start, size_t *end, Error *error) {
    PCRE2_SPTR subject = (PCRE2_SPTR)text;
    int result = PCRE2_ERROR_JIT_STACKLIMIT;
    if (pattern->compiled_to_machine_code)
        result = pcre2_jit_match(pattern->code, subject, size, from, 0, scratch->match, scratch->context);
    /* A repeated group can outgrow the machine code's stack. The interpreter backtracks on the heap. */
    if (result == PCRE2_ERROR_JIT_STACKLIMIT)
        result = pcre2_match(pattern->code, subject, size, from, PCRE2_NO_UTF_CHECK | PCRE2_NO_JIT,
                             scratch->match, scratch->context);
    if (result == PCRE2_ERROR_NOMATCH) {
        *start = *end = size;
        return true;
    }
    if (result < 0) return error_set(error, "the tokenizer's pattern backtracks too much on this text");
    const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(scratch->match);
    *start = bounds[0];
    *end = bounds[1];
    return true;
}
