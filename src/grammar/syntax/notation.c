#include "grammar/syntax/notation.h"

#include <ctype.h>
#include <string.h>

#include "base/utf8.h"

void notation_open(Notation *notation, const Source *source, Scanner scanner) {
    notation->source = source;
    notation->scanner = scanner;
    notation->rules = json_object();
    notation->defined = json_object();
}

Term notation_close(Notation *notation, const char *root) {
    Terms *terms = notation->source->terms;
    const Scanner *scanner = &notation->scanner;
    if (scanner->fault) {
        size_t line = 1, line_start = 0;
        for (size_t i = 0; i < scanner->fault_offset; i++) {
            line += scanner->start[i] == '\n';
            if (scanner->start[i] == '\n') line_start = i + 1;
        }
        terms_fail(terms, "line %zu, column %zu of the grammar: %s", line,
                   scanner->fault_offset - line_start + 1, scanner->fault);
    }
    Term term = notation_rule(notation, root);
    const char *name;
    json_t *rule;
    json_object_foreach(notation->rules, name, rule) {
        if (!json_object_get(notation->defined, name))
            terms_fail(terms, "the grammar does not define the rule `%.100s`", name);
    }
    json_decref(notation->rules);
    json_decref(notation->defined);
    return term;
}

bool notation_take(Notation *notation, const char *text) {
    notation->skip_space(notation);
    return scan_take(&notation->scanner, text);
}

void notation_expect(Notation *notation, const char *text, const char *fault) {
    if (!notation_take(notation, text)) scan_fail(&notation->scanner, fault);
}

bool notation_name(Notation *notation, const char *marks, Buffer *name) {
    Scanner *scanner = &notation->scanner;
    notation->skip_space(notation);
    buffer_truncate(name, 0);
    for (int next; (next = scan_peek(scanner)) > 0 && (isalnum(next) || strchr(marks, next)); scanner->at++) {
        Scanner ahead = *scanner;
        if (scan_take(&ahead, "->")) break;
        buffer_putc(name, (char)next);
    }
    return name->size > 0;
}

void notation_string(Notation *notation, Buffer *text) {
    Scanner *scanner = &notation->scanner;
    while (!scanner->fault && !scan_take(scanner, "\"")) {
        if (scan_peek(scanner) < 0 || scan_peek(scanner) == '\n')
            scan_fail(scanner, "a string lacks its closing quote");
        uint32_t code = scan_take(scanner, "\\") ? scan_escape(scanner) : scan_character(scanner);
        if (code >> 11 == 0xD800 >> 11) scan_fail(scanner, "a string has half of a surrogate pair");
        utf8_append(text, code);
    }
}

Term notation_rule(Notation *notation, const char *name) {
    if (!json_object_get(notation->rules, name))
        json_object_set_new(notation->rules, name, json_integer(term_rule(notation->source->terms)));
    return (Term)json_integer_value(json_object_get(notation->rules, name));
}

void notation_define(Notation *notation, const char *name, Term body) {
    if (json_object_get(notation->defined, name))
        terms_fail(notation->source->terms, "the grammar defines the rule `%.100s` twice", name);
    json_object_set_new(notation->defined, name, json_true());
    term_define(notation->source->terms, notation_rule(notation, name), body);
}

/* Those that leave the allowed texts as they are mean nothing here. */
void notation_options(Notation *notation) {
    Buffer word = {0};
    do {
        notation_name(notation, "_", &word);
        const char *name = buffer_text(&word);
        if (strcmp(name, "capture") != 0 && strcmp(name, "temperature") != 0)
            terms_fail(notation->source->terms,
                       "the grammar has the rule option `%.100s`, which is not supported", name);
        if (!notation_take(notation, "=")) continue;
        if (notation_take(notation, "\""))
            notation_string(notation, &word);
        else
            notation_name(notation, "_.", &word);
    } while (notation_take(notation, ","));
    notation_expect(notation, "]", "a rule's options lack their closing bracket");
    buffer_free(&word);
}

Term notation_group(Notation *notation, const char *close) {
    if (++notation->depth > MAX_NOTATION_NESTING)
        scan_fail(&notation->scanner, "groups are nested too deeply");
    Term term = notation_choice(notation);
    notation->depth--;
    notation_expect(notation, close, "a parenthesis or a bracket is not closed");
    return term;
}

/* False if no quantifier comes next. */
static bool read_quantifier(Notation *notation, uint32_t *min, uint32_t *max) {
    Scanner *scanner = &notation->scanner;
    notation->skip_space(notation);
    int mark = scan_peek(scanner);
    if (mark <= 0 || !strchr("*+?~{", mark)) return false;
    scanner->at++;
    *min = mark == '+';
    *max = mark == '?' ? 1 : UNBOUNDED;
    if (mark != '~' && mark != '{') return true;
    notation->skip_space(notation);
    bool counted = scan_number(scanner, min);
    if (notation_take(notation, mark == '~' ? ".." : ",")) {
        notation->skip_space(notation);
        counted |= scan_number(scanner, max);
    } else {
        *max = *min;
    }
    if (!counted || *min > *max) scan_fail(scanner, "a count is missing, or has its larger number first");
    if (mark == '{') notation_expect(notation, "}", "a count lacks its closing brace");
    return true;
}

static Term read_sequence(Notation *notation) {
    Terms *terms = notation->source->terms;
    TermList parts = {0};
    for (;;) {
        notation->skip_space(notation);
        int next = scan_peek(&notation->scanner);
        if (next < 0 || next == '|' || next == ')' || next == ']' || notation->ends_sequence(notation)) break;
        Term term =
            scan_take(&notation->scanner, "(") ? notation_group(notation, ")") : notation->atom(notation);
        uint32_t min, max;
        term_list_push(&parts,
                       read_quantifier(notation, &min, &max) ? term_repeat(terms, term, min, max) : term);
        if (terms_failed(terms)) scan_fail(&notation->scanner, "it cannot be compiled");
    }
    return term_concat_all(terms, &parts);
}

Term notation_choice(Notation *notation) {
    TermList choices = {0};
    do term_list_push(&choices, read_sequence(notation));
    while (notation_take(notation, "|"));
    return term_or_all(notation->source->terms, &choices);
}

Term notation_embed(Notation *notation, json_t *rule) {
    Term term = notation->scanner.fault ? NOTHING : rule_term(notation->source, rule);
    json_decref(rule);
    return term;
}
