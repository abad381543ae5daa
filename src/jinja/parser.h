/* What the two halves of the parser share: expressions.c, and statements.c above it. */
#pragma once

#include "jinja/lexer.h"
#include "jinja/syntax.h"

typedef struct {
    Run *run;
    Lexer lexer;
    Token token, ahead;
    JinjaTemplate *template;
    Scope *scope, *last_scope;
    const Node *unknown; /* the first unknown filter or test that no condition guards */
    bool conditional;    /* inside an `if` of this scope */
    bool in_loop;
} Parser;

Token parser_advance(Parser *parser);

/* These take a name or a symbol. */
bool parser_at(const Parser *parser, const char *spelling);
bool parser_accept(Parser *parser, const char *spelling);
void parser_expect(Parser *parser, const char *spelling);

Value parser_expect_name(Parser *parser);
__attribute__((noreturn)) void parser_fail(Parser *parser, const char *expected);

/* A copy of `node`, on the current line. */
__attribute__((returns_nonnull)) Node *parser_node(Parser *parser, Node node);
#define NEW_NODE(parser, ...) parser_node(parser, (Node){.kind = __VA_ARGS__})

/* Puts `node` at the end of a list, and returns the new end. */
static inline Node **append_node(Node **end, Node *node) {
    *end = node;
    return &node->next;
}

__attribute__((returns_nonnull)) Node *parse_expression(Parser *parser);
Node *parse_tuple(Parser *parser, bool with_choice); /* expressions with commas, or one alone */
Node *parse_filter(Parser *parser, Node *input);     /* from the filter's name on */
