#include "jinja/lexer.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

#include "jinja/text.h"

static const char *here(const Lexer *lexer) { return lexer->source.text + lexer->at; }

static bool skip(Lexer *lexer, const char *text) {
    if (strncmp(here(lexer), text, strlen(text)) != 0) return false;
    lexer->at += strlen(text);
    return true;
}

static void skip_space(Lexer *lexer) {
    for (size_t at = lexer->at; at < lexer->source.size && code_is_space(text_next(lexer->source, &at));)
        lexer->at = at;
}

static int count_lines(Lexer *lexer) {
    while (lexer->counted < lexer->at) lexer->newlines += lexer->source.text[lexer->counted++] == '\n';
    return lexer->run->line = lexer->newlines + 1;
}

/* Steps over the end of a tag, if that comes next, and over the white space that it removes. */
static bool skip_close(Lexer *lexer, char closer) {
    const char *at = here(lexer);
    char sign = *at == '-' || (*at == '+' && closer != '}') ? *at++ : 0;
    if (at[0] != closer || at[1] != '}') return false;
    lexer->at += sign ? 3 : 2;
    if (sign == '-') skip_space(lexer);
    if (!sign && closer != '}') skip(lexer, "\n");
    return true;
}

/* Steps over a tag's opening and its sign. */
static void skip_open(Lexer *lexer) {
    lexer->at += 2;
    if (!skip(lexer, "-")) skip(lexer, "+");
}

/* The text from `start` to the tag at `end`, less the white space that the tag removes. */
static Value text_before_tag(const Lexer *lexer, size_t start, size_t end) {
    const char *source = lexer->source.text, *tag = source + end;
    Value text = text_part(lexer->source, start, end);
    if (end == lexer->source.size) return text;
    Value bare = text_strip(lexer->run, text, make_none(), SIDE_RIGHT);
    if (tag[2] == '-') return bare;
    if (tag[2] == '+' || tag[1] == '{') return text;
    size_t line = end;
    while (line > start + bare.size && source[line - 1] != '\n') line--;
    return line == 0 || source[line - 1] == '\n' ? text_part(lexer->source, start, line) : text;
}

/* Steps over a statement that consists of `word` alone, if that comes next. */
static bool skip_lone_statement(Lexer *lexer, const char *word, bool trims_line) {
    size_t start = lexer->at;
    skip_open(lexer);
    skip_space(lexer);
    if (skip(lexer, word)) {
        skip_space(lexer);
        if ((!trims_line && skip(lexer, "%}")) || skip_close(lexer, '%')) return true;
    }
    lexer->at = start;
    return false;
}

static Value read_raw(Lexer *lexer) {
    size_t start = lexer->at;
    for (int64_t at; (at = text_find(lexer->run, lexer->source, make_string("{%"), lexer->at)) >= 0;
         lexer->at++) {
        lexer->at = at;
        if (skip_lone_statement(lexer, "endraw", true)) return text_before_tag(lexer, start, at);
    }
    run_fail(lexer->run, "'raw' has no 'endraw'");
}

static void skip_comment(Lexer *lexer) {
    skip_open(lexer);
    for (; !skip_close(lexer, '#'); lexer->at++)
        if (lexer->at == lexer->source.size) run_fail(lexer->run, "a comment has no end");
}

static bool at_tag(const Lexer *lexer) {
    const char *at = here(lexer);
    return at[0] == '{' && (at[1] == '{' || at[1] == '%' || at[1] == '#');
}

static Token next_outside(Lexer *lexer) {
    for (;;) {
        int line = count_lines(lexer);
        size_t start = lexer->at;
        if (start == lexer->source.size)
            return (Token){TOKEN_END, line, make_string("the end of the template")};
        if (!at_tag(lexer)) {
            while (lexer->at < lexer->source.size && !at_tag(lexer)) lexer->at++;
            Value text = text_before_tag(lexer, start, lexer->at);
            if (text.size) return (Token){TOKEN_TEXT, line, text};
        } else if (here(lexer)[1] == '#') {
            skip_comment(lexer);
        } else if (here(lexer)[1] == '%' && skip_lone_statement(lexer, "raw", false)) {
            return (Token){TOKEN_TEXT, line, read_raw(lexer)};
        } else {
            bool prints = here(lexer)[1] == '{';
            lexer->closer = prints ? '}' : '%';
            skip_open(lexer);
            return (Token){prints ? TOKEN_PRINT : TOKEN_STATEMENT, line, make_string(prints ? "{{" : "{%")};
        }
    }
}

static int digit_value(char byte) {
    if (isdigit((uint8_t)byte)) return byte - '0';
    return isxdigit((uint8_t)byte) ? tolower((uint8_t)byte) - 'a' + 10 : 16;
}

static void put_numbered(Lexer *lexer, int base, int least_digits, int most_digits) {
    uint32_t code = 0;
    int count = 0;
    for (; count < most_digits && digit_value(*here(lexer)) < base; count++, lexer->at++)
        code = code * base + digit_value(*here(lexer));
    if (count < least_digits || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000))
        run_fail(lexer->run, "an escape in a string names no character");
    run_put_code(lexer->run, code);
}

static void put_escaped(Lexer *lexer) {
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    const char *letter = *here(lexer) ? strchr(letters, *here(lexer)) : NULL;
    if (letter) {
        run_put(lexer->run, meanings + (letter - letters), 1);
        lexer->at++;
    } else if (digit_value(*here(lexer)) < 8) {
        put_numbered(lexer, 8, 1, 3);
    } else if (skip(lexer, "x")) {
        put_numbered(lexer, 16, 2, 2);
    } else if (skip(lexer, "u")) {
        put_numbered(lexer, 16, 4, 4);
    } else if (skip(lexer, "U")) {
        put_numbered(lexer, 16, 8, 8);
    } else if (skip(lexer, "N")) {
        run_fail(lexer->run, "the escape \\N is not supported; write the character itself");
    } else if (!skip(lexer, "\n")) {
        run_puts(lexer->run, "\\");
    }
}

static Value read_string(Lexer *lexer) {
    char quote[] = {lexer->source.text[lexer->at++], 0};
    size_t mark = lexer->run->out->size;
    while (!skip(lexer, quote)) {
        if (lexer->at == lexer->source.size) run_fail(lexer->run, "a string has no end");
        if (skip(lexer, "\\"))
            put_escaped(lexer);
        else
            run_put(lexer->run, lexer->source.text + lexer->at++, 1);
    }
    return text_since(lexer->run, mark);
}

static void put_digits(Lexer *lexer, int base) {
    while (digit_value(here(lexer)[*here(lexer) == '_']) < base) {
        skip(lexer, "_");
        run_put(lexer->run, lexer->source.text + lexer->at++, 1);
    }
}

static Value read_number(Lexer *lexer) {
    Run *run = lexer->run;
    const char *start = here(lexer);
    int prefix = *start == '0' ? tolower((uint8_t)start[1]) : 0;
    int base = prefix == 'x' ? 16 : prefix == 'o' ? 8 : prefix == 'b' ? 2 : 10;
    if (base != 10 && digit_value(start[2]) >= base) base = 10;
    if (base != 10) lexer->at += 2;
    size_t mark = run->out->size;
    put_digits(lexer, base);
    size_t whole_end = lexer->at;
    if (base == 10 && start[-1] != '.') { /* In a.0.1, both numbers are indices. */
        if (*here(lexer) == '.' && isdigit((uint8_t)here(lexer)[1])) {
            run_put(run, lexer->source.text + lexer->at++, 1);
            put_digits(lexer, 10);
        }
        const char *at = here(lexer);
        size_t length = tolower((uint8_t)*at) != 'e' ? 0 : at[1] == '+' || at[1] == '-' ? 2 : 1;
        if (length && isdigit((uint8_t)at[length])) {
            run_put(run, at, length);
            lexer->at += length;
            put_digits(lexer, 10);
        }
    }
    const char *digits = buffer_text(run->out) + mark;
    errno = 0;
    Value number =
        lexer->at > whole_end ? make_float(strtod(digits, NULL)) : make_int(strtoll(digits, NULL, base));
    if (number.kind == KIND_INT && errno) run_fail(run, "an integer does not fit in 64 bits");
    buffer_truncate(run->out, mark);
    return number;
}

static void skip_name(Lexer *lexer) {
    for (size_t at = lexer->at; at < lexer->source.size; lexer->at = at) {
        uint32_t code = text_next(lexer->source, &at);
        if (code != '_' && !code_is_letter(code) && !code_is_digit(code)) return;
    }
}

static void skip_symbol(Lexer *lexer) {
    static const char *const pairs[] = {"//", "**", "==", "!=", ">=", "<=", NULL};
    for (const char *const *pair = pairs; *pair; pair++)
        if (skip(lexer, *pair)) return;
    size_t start = lexer->at;
    uint32_t code = text_next(lexer->source, &lexer->at);
    if (!code || code >= 0x80 || !strchr("+-/*%~[](){}><=.:|,", (int)code))
        run_fail(lexer->run, "unexpected character '%.*s'", (int)(lexer->at - start),
                 lexer->source.text + start);
    if (strchr("([{", (int)code)) lexer->brackets++;
    if (strchr(")]}", (int)code)) lexer->brackets--;
}

Token lexer_next(Lexer *lexer) {
    if (!lexer->closer) return next_outside(lexer);
    skip_space(lexer);
    int line = count_lines(lexer);
    size_t start = lexer->at;
    char closer = lexer->closer, byte = *here(lexer);
    if (start == lexer->source.size) run_fail(lexer->run, "a tag has no end");
    if (lexer->brackets == 0 && skip_close(lexer, closer)) {
        lexer->closer = 0;
        return (Token){TOKEN_CLOSE, line, make_string(closer == '}' ? "}}" : "%}")};
    }
    if (byte == '"' || byte == '\'') return (Token){TOKEN_LITERAL, line, read_string(lexer)};
    if (isdigit((uint8_t)byte)) return (Token){TOKEN_LITERAL, line, read_number(lexer)};
    skip_name(lexer);
    TokenKind kind = lexer->at > start ? TOKEN_NAME : TOKEN_SYMBOL;
    if (kind == TOKEN_SYMBOL) skip_symbol(lexer);
    return (Token){kind, line, text_part(lexer->source, start, lexer->at)};
}
