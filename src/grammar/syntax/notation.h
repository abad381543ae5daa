/* What EBNF and Lark have in common: named rules, whose bodies are choices of sequences of repeated atoms. */
#pragma once

#include "grammar/syntax/regex_class.h"
#include "grammar/syntax/source.h"

enum { MAX_NOTATION_NESTING = 200 };

typedef struct Notation Notation;
struct Notation {
    const Source *source;
    Scanner scanner;
    json_t *rules;   /* the term of each name that was used or defined */
    json_t *defined; /* a set of names */
    int depth;

    void (*skip_space)(Notation *notation);
    bool (*ends_sequence)(Notation *notation); /* besides at a bar, a closing bracket and the end */
    Term (*atom)(Notation *notation);          /* other than a group in parentheses */
};

void notation_open(Notation *notation, const Source *source, Scanner scanner);

/* Gives the rule `root`, or fails the store with the first fault. */
Term notation_close(Notation *notation, const char *root);

bool notation_take(Notation *notation, const char *text); /* after any space */
void notation_expect(Notation *notation, const char *text, const char *fault);

/* Replaces what `name` holds with the letters, digits and `marks` that come next. False if none do. */
bool notation_name(Notation *notation, const char *marks, Buffer *name);
void notation_string(Notation *notation, Buffer *text); /* appends it; after its opening quote */

Term notation_rule(Notation *notation, const char *name);
void notation_define(Notation *notation, const char *name, Term body);
void notation_options(Notation *notation); /* after the bracket that follows a rule's name */

Term notation_choice(Notation *notation);
Term notation_group(Notation *notation, const char *close); /* after its opening */

/* Takes over a rule of rule.h. */
Term notation_embed(Notation *notation, json_t *rule);
