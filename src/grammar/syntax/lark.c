/* Lark's notation, with llguidance's `%json`, `%regex`, `%lark` and special tokens. There is no separate
 * lexer: a terminal differs from a rule only in that nothing is ignored inside it. */
#include <ctype.h>
#include <string.h>

#include "base/memory.h"
#include "base/utf8.h"
#include "grammar/rule.h"
#include "grammar/syntax/notation.h"
#include "grammar/syntax/pieces.h"
#include "grammar/syntax/regex.h"

#define NAME_MARKS "_-"

typedef struct {
    Notation notation;
    Term ignored; /* a rule, for whatever may follow a lexeme */
    TermList ignorable;
    int base_depth; /* of a nested grammar, which counts as a group */
    bool in_terminal, skips_first;
} Lark;

static Term read_grammar(const Source *source, Scanner *scanner, int depth);

static void skip_line_space(Scanner *scanner) {
    while (scan_take(scanner, " ") || scan_take(scanner, "\t") || scan_take(scanner, "\r") ||
           scan_take(scanner, "\\\n"))
        continue;
    if (scan_take(scanner, "#") || scan_take(scanner, "//"))
        while (scan_peek(scanner) >= 0 && scan_peek(scanner) != '\n') scanner->at++;
}

static void skip_lines(Scanner *scanner) {
    do skip_line_space(scanner);
    while (scan_take(scanner, "\n"));
}

/* A line break ends a definition, unless it is in a group or the next line starts with a bar. */
static void skip_space(Notation *notation) {
    skip_line_space(&notation->scanner);
    Scanner ahead = notation->scanner;
    skip_lines(&ahead);
    if (notation->depth > ((Lark *)notation)->base_depth || scan_peek(&ahead) == '|')
        notation->scanner = ahead;
}

/* An alias names a node of the parse tree, which is not built. */
static bool ends_sequence(Notation *notation) {
    if (!scan_take(&notation->scanner, "->"))
        return scan_peek(&notation->scanner) == '\n' || scan_peek(&notation->scanner) == '}';
    Buffer alias = {0};
    notation_name(notation, NAME_MARKS, &alias);
    buffer_free(&alias);
    return true;
}

static json_t *read_json(Notation *notation) {
    Scanner *scanner = &notation->scanner;
    json_error_t error;
    json_t *value =
        json_loadb(scanner->at, scanner->end - scanner->at, JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, &error);
    if (value)
        scanner->at += error.position;
    else
        scan_fail(scanner, "expected a JSON object");
    return value ? value : json_object();
}

static Term read_substring(Notation *notation) {
    json_t *options = read_json(notation),
           *chunks = json_incref(json_object_get(options, "substring_chunks"));
    const char *text = json_string_value(json_object_get(options, "substring_chars"));
    if (!chunks && !text) scan_fail(&notation->scanner, "expected `substring_chunks` or `substring_chars`");
    if (!chunks) chunks = json_array();
    for (uint32_t code; text && *text;) {
        size_t size = utf8_decode(text, strnlen(text, 4), &code);
        json_array_append_new(chunks, json_stringn_nocheck(text, size));
        text += size;
    }
    Term term = substring_term(notation->source, chunks);
    json_decref(chunks);
    json_decref(options);
    return term;
}

static Term read_directive_atom(Notation *notation) {
    if (scan_take(&notation->scanner, "regex")) return read_substring(notation);
    if (scan_take(&notation->scanner, "json")) {
        json_t *schema = read_json(notation);
        Rule *rule = rule_json(schema, (Spacing){JSON_SPACES, NULL});
        json_decref(schema);
        return notation_embed(notation, rule);
    }
    notation_expect(notation, "lark", "expected %json, %regex or %lark");
    notation_expect(notation, "{", "expected a grammar in braces");
    Term term = read_grammar(notation->source, &notation->scanner, notation->depth + 1);
    notation_expect(notation, "}", "a grammar lacks its closing brace");
    return term;
}

static Term read_token_ids(Notation *notation) {
    const Source *source = notation->source;
    Scanner *scanner = &notation->scanner;
    bool all = scan_take(scanner, "*"), negated = all || scan_take(scanner, "^");
    TermList ranges = {0};
    while (!all && !scanner->fault && (!ranges.count || notation_take(notation, ","))) {
        uint32_t low = 0;
        skip_line_space(scanner);
        bool found = scan_number(scanner, &low);
        uint32_t high = low;
        if (scan_take(scanner, "-")) found &= scan_number(scanner, &high);
        if (!found || low > high || high >= (uint32_t)source->vocab)
            scan_fail(scanner, "expected ids that are in the vocabulary");
        term_list_push(&ranges, scanner->fault
                                    ? NOTHING
                                    : term_range(source->terms, FIRST_TOKEN + low, FIRST_TOKEN + high));
    }
    notation_expect(notation, "]>", "a list of tokens is not closed");
    Term term = term_or_all(source->terms, &ranges);
    return negated ? any_token_except(source, term) : term;
}

static Term read_token(Notation *notation) {
    Scanner *scanner = &notation->scanner;
    if (scan_take(scanner, "<[")) return read_token_ids(notation);
    const char *start = scanner->at;
    while (!scanner->fault && scan_character(scanner) != '>') continue;
    return notation_embed(
        notation, json_pack("{ss ss%}", "type", "token", "token", start, (size_t)(scanner->at - start)));
}

static Term read_regex(Notation *notation) {
    Scanner *scanner = &notation->scanner;
    const char *start = scanner->at;
    for (uint32_t code; !scanner->fault && (code = scan_character(scanner)) != '/';)
        if (code == '\\') (void)scan_character(scanner);
    if (scanner->fault) return NOTHING;
    size_t size = scanner->at - 1 - start;
    Buffer flags = {0};
    while (islower(scan_peek(scanner))) buffer_putc(&flags, *scanner->at++);
    Term term = pattern_term(notation->source, start, size, buffer_text(&flags));
    buffer_free(&flags);
    return term;
}

static uint32_t only_character(Notation *notation, const Buffer *text) {
    uint32_t code = 0;
    if (!text->size || utf8_decode(text->data, text->size, &code) != text->size)
        scan_fail(&notation->scanner, "each end of a range must be one character");
    return code;
}

static Term ignoring_case(Notation *notation, const Buffer *text) {
    Buffer pattern = {0};
    for (size_t i = 0; i < text->size; i++) {
        if (ispunct((unsigned char)text->data[i])) buffer_putc(&pattern, '\\');
        buffer_putc(&pattern, text->data[i]);
    }
    Term term = pattern_term(notation->source, buffer_text(&pattern), pattern.size, "i");
    buffer_free(&pattern);
    return term;
}

static Term read_literal(Notation *notation) {
    Terms *terms = notation->source->terms;
    Buffer text = {0}, last = {0};
    notation_string(notation, &text);
    Term term;
    if (scan_take(&notation->scanner, "i")) {
        term = ignoring_case(notation, &text);
    } else if (notation_take(notation, "..")) {
        notation_expect(notation, "\"", "expected the end of a range");
        notation_string(notation, &last);
        term = term_of_characters(terms, only_character(notation, &text), only_character(notation, &last),
                                  SPELL_RAW);
    } else {
        term = term_bytes(terms, text.data, text.size);
    }
    buffer_free(&text);
    buffer_free(&last);
    return term;
}

static bool is_terminal(const char *name) { return isupper((unsigned char)name[strspn(name, "_")]); }

static Term read_atom(Notation *notation) {
    Lark *lark = (Lark *)notation;
    Scanner *scanner = &notation->scanner;
    Terms *terms = notation->source->terms;
    if (scan_take(scanner, "[")) return term_optional(terms, notation_group(notation, "]"));
    Buffer name = {0};
    Term term = NOTHING;
    if (scan_take(scanner, "\""))
        term = read_literal(notation);
    else if (scan_take(scanner, "/"))
        term = read_regex(notation);
    else if (scan_take(scanner, "%"))
        term = read_directive_atom(notation);
    else if (scan_peek(scanner) == '<')
        term = read_token(notation);
    else if (notation_name(notation, NAME_MARKS, &name))
        term = notation_rule(notation, name.data);
    else
        scan_fail(scanner, "expected a string, a regex, a group or a name");
    bool is_lexeme = term != EMPTY && (!name.size || is_terminal(name.data));
    buffer_free(&name);
    return is_lexeme && !lark->in_terminal ? term_concat(terms, term, lark->ignored) : term;
}

#define EXPONENT "[eE][-+]?\\d+"
#define DECIMAL "(\\d+\\.\\d*|\\.\\d+)"
#define FLOAT "(\\d+" EXPONENT "|" DECIMAL "(" EXPONENT ")?)"

static void import_terminal(Notation *notation, const char *name, const char *alias) {
    static const char *const common[][2] = {
        {"DIGIT", "\\d"},
        {"HEXDIGIT", "[0-9a-fA-F]"},
        {"INT", "\\d+"},
        {"SIGNED_INT", "[-+]?\\d+"},
        {"DECIMAL", DECIMAL},
        {"_EXP", EXPONENT},
        {"FLOAT", FLOAT},
        {"SIGNED_FLOAT", "[-+]?" FLOAT},
        {"NUMBER", FLOAT "|\\d+"},
        {"SIGNED_NUMBER", "[-+]?(" FLOAT "|\\d+)"},
        {"ESCAPED_STRING", "\"([^\"\\\\\\n]|\\\\[^\\n])*\""},
        {"LCASE_LETTER", "[a-z]"},
        {"UCASE_LETTER", "[A-Z]"},
        {"LETTER", "[a-zA-Z]"},
        {"WORD", "[a-zA-Z]+"},
        {"CNAME", "[_a-zA-Z]\\w*"},
        {"WS_INLINE", "[ \\t]+"},
        {"WS", "[ \\t\\f\\r\\n]+"},
        {"CR", "\\r"},
        {"LF", "\\n"},
        {"NEWLINE", "(\\r?\\n)+"},
        {"SH_COMMENT", "#[^\\n]*"},
        {"CPP_COMMENT", "//[^\\n]*"},
        {"C_COMMENT", "/\\*([^*]|\\*+[^*/])*\\*+/"},
        {"SQL_COMMENT", "--[^\\n]*"},
    };
    Terms *terms = notation->source->terms;
    for (size_t i = 0; i < COUNT_OF(common); i++) {
        if (strcmp(name, common[i][0]) != 0) continue;
        notation_define(notation, alias, regex_term(terms, common[i][1], SPELL_RAW));
        return;
    }
    terms_fail(terms, "the grammar imports `%.100s`, which `common` does not have", name);
}

static void read_import(Notation *notation) {
    notation_expect(notation, "common", "only `common` can be imported");
    bool several = notation_take(notation, "(");
    if (!several) notation_expect(notation, ".", "expected a name to import");
    Buffer name = {0}, alias = {0};
    do {
        notation_name(notation, "_", &name);
        bool renamed = notation_take(notation, "->") && notation_name(notation, NAME_MARKS, &alias);
        if (!notation->scanner.fault)
            import_terminal(notation, buffer_text(&name), buffer_text(renamed ? &alias : &name));
    } while (several && notation_take(notation, ","));
    if (several) notation_expect(notation, ")", "a parenthesis is not closed");
    buffer_free(&name);
    buffer_free(&alias);
}

static void read_options(Lark *lark) {
    json_t *options = read_json(&lark->notation);
    const json_t *skips = json_object_get(options, "allow_initial_skip");
    lark->skips_first |= json_is_true(skips);
    if (json_object_size(options) > (skips != NULL))
        scan_fail(&lark->notation.scanner, "the only option is `allow_initial_skip`");
    json_decref(options);
}

/* The marks before a name and a priority after it only shape the parse tree. */
static void read_definition(Lark *lark) {
    Notation *notation = &lark->notation;
    Scanner *scanner = &notation->scanner;
    while (scan_take(scanner, "?") || scan_take(scanner, "!")) continue;
    Buffer name = {0};
    if (!notation_name(notation, NAME_MARKS, &name)) scan_fail(scanner, "expected a rule's name");
    uint32_t priority;
    if (scan_take(scanner, ".-") || scan_take(scanner, ".")) (void)scan_number(scanner, &priority);
    if (notation_take(notation, "[")) notation_options(notation);
    notation_expect(notation, ":", "expected a colon after a rule's name");
    lark->in_terminal = is_terminal(buffer_text(&name));
    Term body = notation_choice(notation);
    if (!scanner->fault) notation_define(notation, name.data, body);
    buffer_free(&name);
}

static void read_line(Lark *lark) {
    Notation *notation = &lark->notation;
    lark->in_terminal = true;
    if (notation_take(notation, "%import"))
        read_import(notation);
    else if (notation_take(notation, "%ignore"))
        term_list_push(&lark->ignorable, notation_choice(notation));
    else if (notation_take(notation, "%grammar_options"))
        read_options(lark);
    else
        read_definition(lark);
    skip_line_space(&notation->scanner);
    int next = scan_peek(&notation->scanner);
    if (next >= 0 && next != '\n' && next != '}')
        scan_fail(&notation->scanner, "expected the end of the line");
}

/* Up to the end, or to the brace that closes a nested grammar. */
static Term read_grammar(const Source *source, Scanner *scanner, int depth) {
    Terms *terms = source->terms;
    Lark lark = {
        {.depth = depth, .skip_space = skip_space, .ends_sequence = ends_sequence, .atom = read_atom},
        .ignored = term_rule(terms),
        .base_depth = depth};
    notation_open(&lark.notation, source, *scanner);
    Scanner *own = &lark.notation.scanner;
    if (depth > MAX_NOTATION_NESTING) scan_fail(own, "grammars are nested too deeply");
    for (skip_lines(own); scan_peek(own) >= 0 && (!depth || scan_peek(own) != '}'); skip_lines(own))
        read_line(&lark);
    *scanner = *own;
    term_define(terms, lark.ignored, term_star(terms, term_or_all(terms, &lark.ignorable)));
    return term_concat(terms, lark.skips_first ? lark.ignored : EMPTY,
                       notation_close(&lark.notation, "start"));
}

Term lark_term(const Source *source, const char *text, size_t size) {
    Scanner scanner = scanner_of(text, size);
    return read_grammar(source, &scanner, 0);
}
