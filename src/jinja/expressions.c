/* Expressions, with Jinja's precedence. It differs from Python's: ** groups to the left, and a sign binds
 * tighter than ** and than filters. */
#include "base/memory.h"
#include "jinja/parser.h"

Token parser_advance(Parser *parser) {
    Token token = parser->token;
    parser->token = parser->ahead;
    parser->ahead = lexer_next(&parser->lexer);
    parser->run->line = token.line;
    return token;
}

static bool spells(Token token, const char *spelling) {
    return (token.kind == TOKEN_NAME || token.kind == TOKEN_SYMBOL) && is_text(token.value, spelling);
}

bool parser_at(const Parser *parser, const char *spelling) { return spells(parser->token, spelling); }

bool parser_accept(Parser *parser, const char *spelling) {
    if (!parser_at(parser, spelling)) return false;
    parser_advance(parser);
    return true;
}

void parser_fail(Parser *parser, const char *expected) {
    Value found = value_to_string(parser->run, parser->token.value);
    const char *quote = parser->token.kind == TOKEN_END ? "" : "'";
    parser->run->line = parser->token.line;
    run_fail(parser->run, "expected %s, found %s%.*s%s", expected, quote, QUOTED(found), quote);
}

void parser_expect(Parser *parser, const char *spelling) {
    if (!parser_accept(parser, spelling)) parser_fail(parser, spelling);
}

Value parser_expect_name(Parser *parser) {
    if (parser->token.kind != TOKEN_NAME) parser_fail(parser, "a name");
    return parser_advance(parser).value;
}

Node *parser_node(Parser *parser, Node node) {
    node.line = parser->run->line;
    node.earlier = parser->template->newest;
    return parser->template->newest = run_copy(parser->run, &node, sizeof node);
}

/* Whether another item follows in a bracketed list, which may end with a comma. */
static bool more_items(Parser *parser, const Node *list, const char *close) {
    if (list && !parser_at(parser, close) && !parser_accept(parser, ",")) parser_fail(parser, close);
    return !parser_accept(parser, close);
}

static Node *parse_collection(Parser *parser, NodeKind kind, const char *close) {
    Node *node = NEW_NODE(parser, kind), **end = &node->list;
    while (more_items(parser, node->list, close)) {
        end = append_node(end, parse_expression(parser));
        if (kind != NODE_DICT) continue;
        parser_expect(parser, ":");
        end = append_node(end, parse_expression(parser));
    }
    return node;
}

static Node *parse_name(Parser *parser) {
    Value name = parser_advance(parser).value;
    if (is_text(name, "none") || is_text(name, "None"))
        return NEW_NODE(parser, NODE_LITERAL, .value = make_none());
    bool truth = is_text(name, "true") || is_text(name, "True");
    if (truth || is_text(name, "false") || is_text(name, "False"))
        return NEW_NODE(parser, NODE_LITERAL, .value = make_bool(truth));
    return NEW_NODE(parser, NODE_NAME, .value = name,
                    .variable = scope_use(parser->run, parser->scope, name, USE_READ));
}

static Node *parse_primary(Parser *parser) {
    if (parser->token.kind == TOKEN_NAME) return parse_name(parser);
    if (parser->token.kind == TOKEN_LITERAL) {
        Value value = parser_advance(parser).value;
        while (value.kind == KIND_STRING && parser->token.kind == TOKEN_LITERAL &&
               parser->token.value.kind == KIND_STRING)
            value = value_concatenate(parser->run, value, parser_advance(parser).value);
        value.growable = false; /* Renderings share it, so none may write behind it. */
        if (value.kind == KIND_STRING) value.trust = TRUST_FULL;
        return NEW_NODE(parser, NODE_LITERAL, .value = value);
    }
    if (parser_accept(parser, "[")) return parse_collection(parser, NODE_LIST, "]");
    if (parser_accept(parser, "{")) return parse_collection(parser, NODE_DICT, "}");
    if (!parser_accept(parser, "(")) parser_fail(parser, "an expression");
    Node *node = parser_at(parser, ")") ? NEW_NODE(parser, NODE_TUPLE) : parse_tuple(parser, true);
    parser_expect(parser, ")");
    return node;
}

static Node *parse_argument(Parser *parser) {
    if (parser_at(parser, "*") || parser_at(parser, "**")) {
        Takes takes = spells(parser_advance(parser), "**") ? TAKES_DICT : TAKES_LIST;
        return NEW_NODE(parser, NODE_SPREAD, .takes = takes, .a = parse_expression(parser));
    }
    if (parser->token.kind != TOKEN_NAME || !spells(parser->ahead, "=")) return parse_expression(parser);
    Value name = parser_advance(parser).value;
    parser_advance(parser);
    return NEW_NODE(parser, NODE_KEYWORD, .value = name, .a = parse_expression(parser));
}

static Node *parse_arguments(Parser *parser, Node *call) {
    for (Node **end = &call->list; more_items(parser, call->list, ")");)
        end = append_node(end, parse_argument(parser));
    return call;
}

static Node *parse_bound(Parser *parser) {
    return parser_at(parser, ":") || parser_at(parser, "]") ? NULL : parse_expression(parser);
}

static Node *parse_subscript(Parser *parser, Node *object) {
    Node *node = NEW_NODE(parser, NODE_ITEM, .a = object);
    if (!parser_at(parser, ":")) node->b = parse_tuple(parser, true);
    if (parser_accept(parser, ":")) {
        node->kind = NODE_SLICE;
        node->c = parse_bound(parser);
        if (parser_accept(parser, ":")) node->list = parse_bound(parser);
    }
    parser_expect(parser, "]");
    return node;
}

static Node *new_attribute(Parser *parser, Node *object, Value name) {
    return NEW_NODE(parser, NODE_ATTRIBUTE, .a = object, .value = name,
                    .builtin = builtin_find(dict_methods, name));
}

static Node *parse_postfix(Parser *parser, Node *node) {
    for (;;) {
        if (parser_accept(parser, "[")) {
            node = parse_subscript(parser, node);
        } else if (parser_accept(parser, "(")) {
            node = parse_arguments(parser, NEW_NODE(parser, NODE_CALL, .a = node));
        } else if (!parser_accept(parser, ".")) {
            return node;
        } else if (parser->token.value.kind == KIND_INT) {
            node = NEW_NODE(parser, NODE_ITEM, .a = node, .b = parse_primary(parser));
        } else {
            node = new_attribute(parser, node, parser_expect_name(parser));
        }
    }
}

static Node *new_builtin(Parser *parser, Node *input, Value name, const Builtin *builtin) {
    Node *node = NEW_NODE(parser, NODE_BUILTIN, .a = input, .value = name, .builtin = builtin);
    if (!builtin && !parser->conditional && !parser->unknown) parser->unknown = node;
    return node;
}

Node *parse_filter(Parser *parser, Node *input) {
    Value name = parser_expect_name(parser);
    Node *node = new_builtin(parser, input, name, filter_find(name));
    return parser_accept(parser, "(") ? parse_arguments(parser, node) : node;
}

static Node *parse_test(Parser *parser, Node *input) {
    bool negated = parser_accept(parser, "not");
    Value name = parser_expect_name(parser);
    Node *node = new_builtin(parser, input, name, builtin_find(predicates, name));
    bool word = parser->token.kind == TOKEN_NAME && !parser_at(parser, "else") && !parser_at(parser, "or") &&
                !parser_at(parser, "and");
    if (parser_accept(parser, "("))
        parse_arguments(parser, node);
    else if (word || parser->token.kind == TOKEN_LITERAL || parser_at(parser, "[") || parser_at(parser, "{"))
        node->list = parse_postfix(parser, parse_primary(parser));
    return negated ? NEW_NODE(parser, NODE_NOT, .a = node) : node;
}

static Node *parse_signed(Parser *parser) {
    if (!parser_at(parser, "-") && !parser_at(parser, "+"))
        return parse_postfix(parser, parse_primary(parser));
    Operator op = spells(parser_advance(parser), "-") ? OP_SUBTRACT : OP_ADD;
    run_enter(parser->run);
    Node *node = NEW_NODE(parser, NODE_SIGN, .op = op, .a = parse_signed(parser));
    run_leave(parser->run);
    return node;
}

static Node *parse_filtered(Parser *parser) {
    for (Node *node = parse_signed(parser);;) {
        if (parser_accept(parser, "|"))
            node = parse_filter(parser, node);
        else if (parser_accept(parser, "is"))
            node = parse_test(parser, node);
        else if (parser_accept(parser, "("))
            node = parse_arguments(parser, NEW_NODE(parser, NODE_CALL, .a = node));
        else
            return node;
    }
}

enum { LEVEL_COMPARE, LEVEL_SUM, LEVEL_JOIN, LEVEL_PRODUCT, LEVEL_POWER, LEVEL_OPERAND };

static bool accept_operator(Parser *parser, int level, Operator *op) {
    static const struct {
        const char *spelling;
        int level;
    } operators[] = {
        [OP_ADD] = {"+", LEVEL_SUM},
        [OP_SUBTRACT] = {"-", LEVEL_SUM},
        [OP_MULTIPLY] = {"*", LEVEL_PRODUCT},
        [OP_DIVIDE] = {"/", LEVEL_PRODUCT},
        [OP_FLOOR_DIVIDE] = {"//", LEVEL_PRODUCT},
        [OP_MODULO] = {"%", LEVEL_PRODUCT},
        [OP_POWER] = {"**", LEVEL_POWER},
        [OP_JOIN] = {"~", LEVEL_JOIN},
        [OP_EQUAL] = {"==", LEVEL_COMPARE},
        [OP_NOT_EQUAL] = {"!=", LEVEL_COMPARE},
        [OP_LESS] = {"<", LEVEL_COMPARE},
        [OP_LESS_EQUAL] = {"<=", LEVEL_COMPARE},
        [OP_GREATER] = {">", LEVEL_COMPARE},
        [OP_GREATER_EQUAL] = {">=", LEVEL_COMPARE},
        [OP_IN] = {"in", LEVEL_COMPARE},
    };
    for (*op = 0; *op < COUNT_OF(operators); ++*op)
        if (operators[*op].level == level && parser_accept(parser, operators[*op].spelling)) return true;
    *op = OP_NOT_IN;
    return level == LEVEL_COMPARE && spells(parser->ahead, "in") && parser_accept(parser, "not") &&
           parser_accept(parser, "in");
}

static Node *parse_arithmetic(Parser *parser, int level) {
    if (level == LEVEL_OPERAND) return parse_filtered(parser);
    run_enter(parser->run);
    Node *node = parse_arithmetic(parser, level + 1);
    for (Operator op; accept_operator(parser, level, &op);)
        node = NEW_NODE(parser, NODE_OPERATOR, .op = op, .a = node, .b = parse_arithmetic(parser, level + 1));
    run_leave(parser->run);
    return node;
}

static Node *parse_comparisons(Parser *parser) {
    Node *first = parse_arithmetic(parser, LEVEL_SUM), *links = NULL, **end = &links;
    for (Operator op; accept_operator(parser, LEVEL_COMPARE, &op);)
        end = append_node(
            end, NEW_NODE(parser, NODE_OPERATOR, .op = op, .a = parse_arithmetic(parser, LEVEL_SUM)));
    return links ? NEW_NODE(parser, NODE_COMPARISONS, .a = first, .list = links) : first;
}

static Node *parse_not(Parser *parser) {
    run_enter(parser->run);
    Node *node = parser_accept(parser, "not") ? NEW_NODE(parser, NODE_NOT, .a = parse_not(parser))
                                              : parse_comparisons(parser);
    run_leave(parser->run);
    return node;
}

static Node *parse_and(Parser *parser) {
    Node *node = parse_not(parser);
    while (parser_accept(parser, "and")) node = NEW_NODE(parser, NODE_AND, .a = node, .b = parse_not(parser));
    return node;
}

static Node *parse_or(Parser *parser) {
    Node *node = parse_and(parser);
    while (parser_accept(parser, "or")) node = NEW_NODE(parser, NODE_OR, .a = node, .b = parse_and(parser));
    return node;
}

Node *parse_expression(Parser *parser) {
    const Node *unknown = parser->unknown;
    run_enter(parser->run);
    Node *node = parse_or(parser);
    while (parser_accept(parser, "if")) {
        node = NEW_NODE(parser, NODE_CHOICE, .b = node, .a = parse_or(parser));
        if (parser_accept(parser, "else")) node->c = parse_expression(parser);
        parser->unknown = unknown;
    }
    run_leave(parser->run);
    return node;
}

Node *parse_tuple(Parser *parser, bool with_choice) {
    Node *(*parse_item)(Parser *) = with_choice ? parse_expression : parse_or;
    Node *first = parse_item(parser), **end = &first->next;
    if (!parser_at(parser, ",")) return first;
    while (parser_accept(parser, ",") && parser->token.kind != TOKEN_CLOSE && !parser_at(parser, ")"))
        end = append_node(end, parse_item(parser));
    return NEW_NODE(parser, NODE_TUPLE, .list = first);
}
