/* GBNF, as llama.cpp has it, with the macros that xgrammar adds. */
#include <ctype.h>
#include <string.h>

#include "grammar/syntax/notation.h"
#include "grammar/syntax/pieces.h"
#include "grammar/syntax/regex.h"

#define NAME_MARKS "_-."

enum { MAX_TUPLE_NESTING = 2 };

/* `(= ...)` after a rule's body is a hint about what follows the rule, and allows nothing more or less. */
static bool at_hint(const Notation *notation) {
    Scanner ahead = notation->scanner;
    return scan_take(&ahead, "(=");
}

static void skip_space(Notation *notation) {
    Scanner *scanner = &notation->scanner;
    for (bool comment = false; scanner->at < scanner->end; scanner->at++) {
        comment = *scanner->at == '#' || (comment && *scanner->at != '\n');
        if (!comment && !isspace(scan_peek(scanner))) return;
    }
}

/* At the name of the next rule. */
static bool ends_sequence(Notation *notation) {
    Notation ahead = *notation;
    Buffer name = {0};
    bool named = notation_name(&ahead, NAME_MARKS, &name);
    buffer_free(&name);
    if (named && scan_take(&ahead.scanner, "["))
        while (scan_peek(&ahead.scanner) > 0 && !strchr("[]\n", *ahead.scanner.at++)) continue;
    return named ? notation_take(&ahead, "::=") : at_hint(notation);
}

/* Appends a macro's arguments, up to the closing parenthesis. A rule's name becomes {"rule": its term}. */
static void read_arguments(Notation *notation, json_t *list, json_t *named, int depth) {
    Scanner *scanner = &notation->scanner;
    Buffer word = {0}, key = {0};
    while (!scanner->fault && !notation_take(notation, ")")) {
        Notation ahead = *notation;
        bool has_key = named && notation_name(&ahead, "_", &key) && notation_take(&ahead, "=");
        if (has_key) *scanner = ahead.scanner;
        uint32_t number;
        json_t *value = json_null();
        buffer_truncate(&word, 0);
        if (notation_take(notation, "\"")) {
            notation_string(notation, &word);
            value = json_stringn_nocheck(buffer_text(&word), word.size);
        } else if (depth < MAX_TUPLE_NESTING && scan_take(scanner, "(")) {
            value = json_array();
            read_arguments(notation, value, NULL, depth + 1);
        } else if (scan_number(scanner, &number)) {
            value = json_integer(number);
        } else if (!notation_name(notation, NAME_MARKS, &word)) {
            scan_fail(scanner, "expected an argument of a macro");
        } else if (strcmp(word.data, "true") == 0 || strcmp(word.data, "false") == 0) {
            value = json_boolean(*word.data == 't');
        } else {
            value = json_pack("{sI}", "rule", (json_int_t)notation_rule(notation, word.data));
        }
        if (has_key)
            json_object_set_new(named, key.data, value);
        else
            json_array_append_new(list, value);
        (void)notation_take(notation, ",");
    }
    buffer_free(&word);
    buffer_free(&key);
}

static Term dispatch_macro(const Source *source, const json_t *pairs, const json_t *named, bool by_token) {
    Terms *terms = source->terms;
    TermList triggers = {0}, bodies = {0};
    for (size_t i = 0; i < json_array_size(pairs); i++) {
        const json_t *pair = json_array_get(pairs, i),
                     *rule = json_object_get(json_array_get(pair, 1), "rule");
        if (!rule) terms_fail(terms, "expected a dispatch to have pairs of a tag and a rule's name");
        Term trigger = mark_term(source, json_array_get(pair, 0), by_token);
        term_list_push(&triggers, trigger);
        term_list_push(&bodies, term_concat(terms, trigger, (Term)json_integer_value(rule)));
    }
    Dispatch dispatch = {by_token, term_or_all(terms, &triggers), term_or_all(terms, &bodies),
                         any_mark(source, json_object_get(named, "excludes"), by_token),
                         .once = json_is_false(json_object_get(named, "loop_after_dispatch"))};
    return dispatch_term(source, dispatch);
}

static Term regex_macro(const Source *source, const json_t *pattern, const json_t *named) {
    Terms *terms = source->terms;
    if (!json_is_string(pattern)) return terms_fail(terms, "expected `Regex` to have a string");
    const char *flags = json_string_value(json_object_get(named, "flags"));
    Term term =
        pattern_term(source, json_string_value(pattern), json_string_length(pattern), flags ? flags : "s");
    if (!json_is_true(json_object_get(named, "json_string"))) return term;
    return term_and(terms, term, regex_term(terms, "[^\"\\\\\\0-\\x1F]*", SPELL_RAW));
}

static Term read_macro(Notation *notation, const char *name) {
    const Source *source = notation->source;
    json_t *list = json_array(), *named = json_object();
    read_arguments(notation, list, named, 0);
    Term term;
    if (notation->scanner.fault)
        term = NOTHING;
    else if (strcmp(name, "Regex") == 0)
        term = regex_macro(source, json_array_get(list, 0), named);
    else if (strcmp(name, "Substring") == 0)
        term = substring_term(source, list);
    else if (strcmp(name, "Token") == 0)
        term = any_mark(source, list, true);
    else if (strcmp(name, "ExcludeToken") == 0)
        term = any_token_except(source, any_mark(source, list, true));
    else
        term = dispatch_macro(source, list, named, strcmp(name, "TokenTagDispatch") == 0);
    json_decref(list);
    json_decref(named);
    return term;
}

static bool is_macro(const char *name) {
    static const char *const macros[] = {"Regex",       "Substring",        "Token", "ExcludeToken",
                                         "TagDispatch", "TokenTagDispatch", NULL};
    for (const char *const *macro = macros; *macro; macro++)
        if (strcmp(name, *macro) == 0) return true;
    return false;
}

static Term read_atom(Notation *notation) {
    Scanner *scanner = &notation->scanner;
    Terms *terms = notation->source->terms;
    if (scan_peek(scanner) == '[') {
        CharSet set = {0};
        scan_set(scanner, false, &set);
        return term_of_set(terms, &set, SPELL_RAW);
    }
    Buffer text = {0};
    Term term = NOTHING;
    if (scan_take(scanner, "\"")) {
        notation_string(notation, &text);
        term = term_bytes(terms, text.data, text.size);
    } else if (scan_take(scanner, ".")) {
        term = term_any_character(terms, SPELL_RAW);
    } else if (!notation_name(notation, NAME_MARKS, &text)) {
        scan_fail(scanner, "expected a string, a class, a group or a rule's name");
    } else {
        term = is_macro(text.data) && notation_take(notation, "(") ? read_macro(notation, text.data)
                                                                   : notation_rule(notation, text.data);
    }
    buffer_free(&text);
    return term;
}

Term ebnf_term(const Source *source, const char *text, size_t size) {
    Notation notation = {.skip_space = skip_space, .ends_sequence = ends_sequence, .atom = read_atom};
    notation_open(&notation, source, scanner_of(text, size));
    Buffer name = {0};
    while (notation_name(&notation, NAME_MARKS, &name)) {
        if (notation_take(&notation, "[")) notation_options(&notation);
        notation_expect(&notation, "::=", "expected ::= after a rule's name");
        Term body = notation_choice(&notation);
        if (!notation.scanner.fault) notation_define(&notation, name.data, body);
        if (notation_take(&notation, "(=")) (void)notation_group(&notation, ")");
    }
    if (scan_peek(&notation.scanner) >= 0) scan_fail(&notation.scanner, "expected a rule's name");
    buffer_free(&name);
    return notation_close(&notation, "root");
}
