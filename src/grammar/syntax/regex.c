/* A part of a pattern without assertions becomes a term as it is parsed. An assertion depends on all that
 * follows it, so the rest is kept as a tree, and compiled from right to left. */
#include "grammar/syntax/regex.h"

#include <ctype.h>
#include <string.h>

#include "base/arena.h"
#include "grammar/syntax/regex_class.h"

enum { MAX_NESTING = 200, MAX_UNROLLED = 64 };

typedef enum {
    PIECE_PLAIN,
    PIECE_SEQUENCE,
    PIECE_CHOICE,
    PIECE_REPEAT,
    PIECE_START,
    PIECE_END,
    PIECE_BOUNDARY,
    PIECE_LOOKAHEAD,
} PieceKind;

typedef struct Piece {
    PieceKind kind;
    Term term;
    uint32_t min, max;
    bool negated;
    struct Piece *last_part, *before; /* parts are listed backwards */
} Piece;

typedef struct {
    Terms *terms;
    Scanner scanner;
    RegexOptions options;
    Arena arena;
    int depth;
} Parser;

static Piece *new_piece(Parser *parser, Piece piece) {
    if (!terms_charge(parser->terms, sizeof piece)) scan_fail(&parser->scanner, "it is too large");
    return arena_keep(&parser->arena, xmemdup(&piece, sizeof piece));
}

static Piece *plain(Parser *parser, Term term) {
    return new_piece(parser, (Piece){PIECE_PLAIN, .term = term});
}

/* A sequence or a choice, which is plain if all its parts are. */
static Piece *join(Parser *parser, PieceKind kind, Piece *last) {
    if (last && !last->before) return last;
    for (const Piece *part = last; part; part = part->before)
        if (part->kind != PIECE_PLAIN) return new_piece(parser, (Piece){kind, .last_part = last});
    TermList choices = {0};
    Term sequence = EMPTY;
    for (const Piece *part = last; part; part = part->before) {
        if (kind == PIECE_CHOICE)
            term_list_push(&choices, part->term);
        else
            sequence = term_concat(parser->terms, part->term, sequence);
    }
    return plain(parser, kind == PIECE_CHOICE ? term_or_all(parser->terms, &choices) : sequence);
}

static Piece *parse_choice(Parser *parser);

/* After "(?". True for flags that hold for the rest of the enclosing group. */
static bool parse_group_kind(Parser *parser) {
    Scanner *scanner = &parser->scanner;
    if (scan_take(scanner, "<=") || scan_take(scanner, "<!"))
        scan_fail(scanner, "lookbehind cannot be enforced");
    if (scan_take(scanner, "<") || scan_take(scanner, "P<")) {
        while (!scanner->fault && scan_character(scanner) != '>') continue;
        return false;
    }
    for (bool on = true; !scanner->fault;) {
        uint32_t flag = scan_character(scanner);
        if (flag == ':' || flag == ')') return flag == ')';
        if (flag == 'i')
            parser->options.ignore_case = on;
        else if (flag == 's')
            parser->options.dot_all = on;
        else if (flag == '-')
            on = false;
        else if (flag != 'u')
            scan_fail(scanner, "a group is of a kind, or has a flag, that is not supported");
    }
    return false;
}

static Piece *parse_group(Parser *parser) {
    Scanner *scanner = &parser->scanner;
    RegexOptions outer = parser->options;
    bool negated = scan_take(scanner, "?!");
    bool looks = negated || scan_take(scanner, "?=");
    if (!looks && scan_take(scanner, "?") && parse_group_kind(parser)) return plain(parser, EMPTY);
    if (negated) parser->options.spelling = spelled_fully(outer.spelling);
    if (++parser->depth > MAX_NESTING) scan_fail(scanner, "groups are nested too deeply");
    Piece *inner = parse_choice(parser);
    parser->depth--;
    parser->options = outer;
    if (!scan_take(scanner, ")")) scan_fail(scanner, "a parenthesis is not closed");
    return looks ? new_piece(parser, (Piece){PIECE_LOOKAHEAD, .negated = negated, .last_part = inner})
                 : inner;
}

static Piece *parse_atom(Parser *parser) {
    static const struct {
        const char *text;
        PieceKind kind;
        bool negated;
    } assertions[] = {{"^", PIECE_START, false},    {"\\A", PIECE_START, false},
                      {"$", PIECE_END, false},      {"\\Z", PIECE_END, false},
                      {"\\z", PIECE_END, false},    {"\\b", PIECE_BOUNDARY, false},
                      {"\\B", PIECE_BOUNDARY, true}};
    Scanner *scanner = &parser->scanner;
    if (scan_take(scanner, "(")) return parse_group(parser);
    for (size_t i = 0; i < COUNT_OF(assertions); i++)
        if (scan_take(scanner, assertions[i].text))
            return new_piece(parser, (Piece){assertions[i].kind, .negated = assertions[i].negated});
    int next = scan_peek(scanner);
    if (next == '*' || next == '+' || next == '?') scan_fail(scanner, "a quantifier has nothing to repeat");
    CharSet set = {0};
    if (scan_take(scanner, ".")) {
        static const uint32_t breaks[] = {'\n', '\r', 0x2028, 0x2029};
        for (size_t i = 0; !parser->options.dot_all && i < COUNT_OF(breaks); i++)
            char_set_add(&set, breaks[i], breaks[i]);
        char_set_invert(&set);
    } else {
        scan_set(scanner, parser->options.ignore_case, &set);
    }
    return plain(parser, term_of_set(parser->terms, &set, parser->options.spelling));
}

static Piece *parse_repeat(Parser *parser) {
    Scanner *scanner = &parser->scanner;
    Piece *piece = parse_atom(parser);
    uint32_t min = 0, max = UNBOUNDED;
    if (scan_take(scanner, "+"))
        min = 1;
    else if (scan_take(scanner, "?"))
        max = 1;
    else if (!scan_take(scanner, "*") && !scan_counts(scanner, &min, &max))
        return piece;
    (void)scan_take(scanner, "?"); /* a lazy quantifier allows the same texts */
    if (piece->kind == PIECE_PLAIN) return plain(parser, term_repeat(parser->terms, piece->term, min, max));
    if (max > MAX_UNROLLED) scan_fail(scanner, "an anchor or a lookahead inside a loop cannot be enforced");
    return new_piece(parser, (Piece){PIECE_REPEAT, .min = min, .max = max, .last_part = piece});
}

static Piece *parse_sequence(Parser *parser) {
    Piece *last = NULL;
    for (int next; (next = scan_peek(&parser->scanner)) >= 0 && next != '|' && next != ')';) {
        Piece *piece = parse_repeat(parser);
        piece->before = last;
        last = piece;
    }
    return join(parser, PIECE_SEQUENCE, last);
}

static Piece *parse_choice(Parser *parser) {
    Piece *last = NULL;
    do {
        Piece *piece = parse_sequence(parser);
        piece->before = last;
        last = piece;
    } while (scan_take(&parser->scanner, "|"));
    return join(parser, PIECE_CHOICE, last);
}

/* The whole rest of the text, for each thing that an assertion can see behind it. */
enum { AT_START, AFTER_WORD, AFTER_OTHER, PLACES };
typedef struct {
    Term from[PLACES];
} Rest;

typedef struct {
    Terms *terms;
    Term any_text, word, other; /* the last two are one character */
} Compiler;

static Rest everywhere(Term term) { return (Rest){{term, term, term}}; }

static Rest either(Terms *terms, Rest a, Rest b) {
    for (int place = 0; place < PLACES; place++) a.from[place] = term_or(terms, a.from[place], b.from[place]);
    return a;
}

static Term ending_in(const Compiler *compiler, Term term, Term character) {
    return term_and(compiler->terms, term, term_concat(compiler->terms, compiler->any_text, character));
}

static Rest compile_plain(const Compiler *compiler, Term term, Rest rest) {
    Terms *terms = compiler->terms;
    Term onward;
    if (rest.from[AFTER_WORD] != rest.from[AFTER_OTHER])
        onward = term_or(
            terms, term_concat(terms, ending_in(compiler, term, compiler->word), rest.from[AFTER_WORD]),
            term_concat(terms, ending_in(compiler, term, compiler->other), rest.from[AFTER_OTHER]));
    else if (rest.from[AT_START] != rest.from[AFTER_WORD] && term_allows_empty(terms, term))
        onward = term_concat(terms, term_except(terms, term, EMPTY), rest.from[AFTER_WORD]);
    else
        return everywhere(term_concat(terms, term, rest.from[AFTER_WORD]));
    return term_allows_empty(terms, term) ? either(terms, everywhere(onward), rest) : everywhere(onward);
}

/* Keeps those rests that are in `ahead`, or those that are not. */
static Term filter(Terms *terms, Term rest, Term ahead, bool negated) {
    return negated ? term_except(terms, rest, ahead) : term_and(terms, rest, ahead);
}

static Rest compile(const Compiler *compiler, const Piece *piece, Rest rest) {
    Terms *terms = compiler->terms;
    Rest result = everywhere(NOTHING);
    if (!terms_spend(terms, 1)) return result;
    switch (piece->kind) {
    case PIECE_PLAIN: return compile_plain(compiler, piece->term, rest);
    case PIECE_SEQUENCE:
        for (const Piece *part = piece->last_part; part; part = part->before)
            rest = compile(compiler, part, rest);
        return rest;
    case PIECE_CHOICE:
        for (const Piece *part = piece->last_part; part; part = part->before)
            result = either(terms, result, compile(compiler, part, rest));
        return result;
    case PIECE_REPEAT:
        result = rest;
        for (uint32_t count = piece->max; count > 0; count--) {
            result = compile(compiler, piece->last_part, result);
            if (count > piece->min) result = either(terms, result, rest);
        }
        return result;
    case PIECE_START: result.from[AT_START] = rest.from[AT_START]; return result;
    case PIECE_END:
        for (int place = 0; place < PLACES; place++)
            result.from[place] = term_and(terms, rest.from[place], EMPTY);
        return result;
    case PIECE_BOUNDARY:
        for (int place = 0; place < PLACES; place++)
            result.from[place] =
                filter(terms, rest.from[place], term_concat(terms, compiler->word, compiler->any_text),
                       (place == AFTER_WORD) != piece->negated);
        return result;
    default:
        result = compile(compiler, piece->last_part, everywhere(compiler->any_text));
        for (int place = 0; place < PLACES; place++)
            result.from[place] = filter(terms, rest.from[place], result.from[place], piece->negated);
        return result;
    }
}

static Term compile_pattern(Terms *terms, const Piece *root, RegexOptions options) {
    if (root->kind == PIECE_PLAIN)
        return options.search ? term_containing(terms, root->term, options.spelling) : root->term;
    Spelling spelling = spelled_fully(options.spelling);
    Compiler compiler = {terms, term_any_text(terms, spelling), regex_term(terms, "\\w", spelling),
                         regex_term(terms, "\\W", spelling)};
    Rest rest = compile(&compiler, root, everywhere(options.search ? compiler.any_text : EMPTY));
    return (options.search ? compile_plain(&compiler, compiler.any_text, rest) : rest).from[AT_START];
}

bool regex_compile(Terms *terms, const char *pattern, size_t size, RegexOptions options, Term *term,
                   Error *error) {
    Parser parser = {terms, scanner_of(pattern, size), options, {0}, 0};
    const Piece *root = parse_choice(&parser);
    if (scan_peek(&parser.scanner) >= 0) scan_fail(&parser.scanner, "a parenthesis is not opened");
    const char *fault = parser.scanner.fault;
    *term = fault ? NOTHING : compile_pattern(terms, root, options);
    arena_free(&parser.arena);
    return !fault || error_set(error, "%s, at byte %zu of the pattern", fault, parser.scanner.fault_offset);
}

Term regex_term(Terms *terms, const char *pattern, Spelling spelling) {
    Term term;
    Error error;
    RegexOptions options = {spelling, .dot_all = true};
    CHECK(regex_compile(terms, pattern, strlen(pattern), options, &term, &error) || terms_failed(terms));
    return term;
}
