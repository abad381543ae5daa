#include "grammar/syntax/pieces.h"

#include <string.h>

#include "grammar/syntax/regex.h"

Term token_term(const Source *source, const json_t *token) {
    const char *text = json_string_value(token);
    json_int_t id = text ? tokenizer_find(source->tokenizer, text) : json_integer_value(token);
    if (!text && !json_is_integer(token))
        return terms_fail(source->terms, "expected a token's id or text, found %s", json_type_name(token));
    if (id >= 0 && id < source->vocab) return term_range(source->terms, FIRST_TOKEN + id, FIRST_TOKEN + id);
    return text ? terms_fail(source->terms, "the vocabulary has no token \"%.100s\"", text)
                : terms_fail(source->terms, "the vocabulary has no token %lld", (long long)id);
}

Term any_token_except(const Source *source, Term tokens) {
    return term_except(source->terms, term_range(source->terms, FIRST_TOKEN, FIRST_TOKEN + source->vocab - 1),
                       tokens);
}

Term mark_term(const Source *source, const json_t *mark, bool by_token) {
    if (by_token) return token_term(source, mark);
    if (!json_string_length(mark))
        return terms_fail(source->terms,
                          "expected each trigger and each exclusion to be a string that is not empty");
    return term_bytes(source->terms, json_string_value(mark), json_string_length(mark));
}

Term any_mark(const Source *source, const json_t *marks, bool by_token) {
    TermList list = {0};
    for (size_t i = 0; i < json_array_size(marks); i++)
        term_list_push(&list, mark_term(source, json_array_get(marks, i), by_token));
    return term_or_all(source->terms, &list);
}

Term pattern_term(const Source *source, const char *pattern, size_t size, const char *flags) {
    if (flags[strspn(flags, "isu")])
        return terms_fail(source->terms, "expected a regex's flags to be i, s or u; found \"%.20s\"", flags);
    RegexOptions options = {SPELL_RAW, .dot_all = strchr(flags, 's'), .ignore_case = strchr(flags, 'i')};
    Term term;
    Error error;
    return regex_compile(source->terms, pattern, size, options, &term, &error)
               ? term
               : terms_fail(source->terms, "%s", error.message);
}

Term substring_term(const Source *source, const json_t *chunks) {
    Terms *terms = source->terms;
    TermList starts = {0};
    Term run = EMPTY;
    term_list_push(&starts, run);
    for (size_t i = json_array_size(chunks); i-- > 0;) {
        const json_t *chunk = json_array_get(chunks, i);
        if (!json_is_string(chunk))
            terms_fail(terms, "expected a substring's chunk to be a string, found %s", json_type_name(chunk));
        run = term_optional(
            terms,
            term_concat(terms, term_bytes(terms, json_string_value(chunk), json_string_length(chunk)), run));
        term_list_push(&starts, run);
    }
    return term_or_all(terms, &starts);
}

Term dispatch_term(const Source *source, Dispatch dispatch) {
    Terms *terms = source->terms;
    Term stops = term_or(terms, dispatch.triggers, dispatch.excluded);
    Term free_output = dispatch.by_token ? term_star(terms, any_token_except(source, stops))
                                         : term_text_without(terms, stops);
    if (dispatch.once)
        return dispatch.at_least_one ? dispatch.bodies
                                     : term_concat(terms, free_output, term_optional(terms, dispatch.bodies));
    Term rounds = term_repeat(terms, term_concat(terms, dispatch.bodies, free_output), dispatch.at_least_one,
                              UNBOUNDED);
    return dispatch.at_least_one ? rounds : term_concat(terms, free_output, rounds);
}
