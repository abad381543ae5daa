/* Statements, and compiling as a whole. Several statements are spelled with others: a macro is an assignment,
 * and a filter block prints a filtered capture. */
#include "base/memory.h"
#include "jinja/parser.h"
#include "jinja/text.h"

static Node *parse_statements(Parser *parser);

/* What opening a scope changes in the parser. */
typedef struct {
    Scope *scope;
    bool conditional, in_loop;
} Outside;

static Outside open_scope(Parser *parser, Node *node, bool has_frame) {
    Outside outside = {parser->scope, parser->conditional, parser->in_loop};
    Scope *scope = RUN_NEW(parser->run, Scope, .parent = parser->scope);
    scope->frame = has_frame ? scope : parser->scope->frame;
    parser->last_scope->next = scope;
    node->scope = parser->scope = parser->last_scope = scope;
    parser->conditional = false;
    parser->in_loop &= !has_frame && node->kind != NODE_CAPTURE;
    return outside;
}

static void close_scope(Parser *parser, Outside outside) {
    parser->scope = outside.scope;
    parser->conditional = outside.conditional;
    parser->in_loop = outside.in_loop;
}

static void expect_close(Parser *parser) {
    if (parser->token.kind != TOKEN_CLOSE) parser_fail(parser, "the end of the tag");
    parser_advance(parser);
}

/* From the end of the opening tag to the name in the tag that ends the body. */
static Node *parse_body(Parser *parser) {
    parser_accept(parser, ":");
    expect_close(parser);
    return parse_statements(parser);
}

static Node *parse_scoped_body(Parser *parser, NodeKind kind) {
    Node *node = NEW_NODE(parser, kind);
    Outside outside = open_scope(parser, node, false);
    node->list = parse_body(parser);
    close_scope(parser, outside);
    return node;
}

static Node *parse_target_name(Parser *parser) {
    static const char *const constants[] = {"true", "false", "none", "True", "False", "None"};
    for (size_t i = 0; i < COUNT_OF(constants); i++)
        if (parser_at(parser, constants[i])) parser_fail(parser, "a name to assign to");
    return NEW_NODE(parser, NODE_NAME, .value = parser_expect_name(parser));
}

/* Names, a namespace's attributes, or tuples of these. `declare` gives them their variables. */
static Node *parse_target(Parser *parser) {
    Node *first = NULL, **end = &first;
    bool is_tuple = false;
    run_enter(parser->run);
    do {
        bool bracketed = parser_accept(parser, "(");
        Node *node = bracketed ? parse_target(parser) : parse_target_name(parser);
        if (bracketed)
            parser_expect(parser, ")");
        else if (parser_accept(parser, "."))
            node = NEW_NODE(parser, NODE_ATTRIBUTE, .a = node, .value = parser_expect_name(parser));
        end = append_node(end, node);
        is_tuple |= parser_at(parser, ",");
    } while (parser_accept(parser, ",") && !parser_at(parser, ")"));
    run_leave(parser->run);
    return is_tuple ? NEW_NODE(parser, NODE_TUPLE, .list = first) : first;
}

static void declare(Parser *parser, Node *target, Use use) {
    if (target->kind == NODE_NAME)
        target->variable = scope_use(parser->run, parser->scope, target->value, use);
    if (target->kind == NODE_ATTRIBUTE) declare(parser, target->a, USE_READ);
    for (Node *item = target->list; item; item = item->next) declare(parser, item, use);
}

static Node *new_assignment(Parser *parser, Node *target, Node *value) {
    declare(parser, target, parser->conditional ? USE_MAYBE_ASSIGN : USE_ASSIGN);
    return NEW_NODE(parser, NODE_SET, .a = target, .b = value);
}

/* The filters come before the body that they apply to. */
static Node *parse_filtered_capture(Parser *parser, bool starts_with_filter, const char *end) {
    Node *capture = NEW_NODE(parser, NODE_CAPTURE);
    Node *value = starts_with_filter ? parse_filter(parser, capture) : capture;
    while (parser_accept(parser, "|")) value = parse_filter(parser, value);
    Outside outside = open_scope(parser, capture, false);
    capture->list = parse_body(parser);
    close_scope(parser, outside);
    parser_expect(parser, end);
    return value;
}

static Node *parse_set(Parser *parser) {
    Node *target = parse_target(parser);
    Node *value = parser_accept(parser, "=") ? parse_tuple(parser, true)
                                             : parse_filtered_capture(parser, false, "endset");
    return new_assignment(parser, target, value);
}

static Node *parse_if(Parser *parser) {
    bool conditional = parser->conditional;
    parser->conditional = true;
    Node *first = NEW_NODE(parser, NODE_IF), *node = first;
    for (;; node = node->c = NEW_NODE(parser, NODE_IF)) {
        node->a = parse_tuple(parser, false);
        node->list = parse_body(parser);
        if (!parser_accept(parser, "elif")) break;
    }
    if (parser_accept(parser, "else")) node->b = parse_body(parser);
    parser_expect(parser, "endif");
    parser->conditional = conditional;
    return first;
}

/* A recursive loop needs a frame, and says so only at the end of its tag. */
static Node *parse_for(Parser *parser) {
    Node *node = NEW_NODE(parser, NODE_FOR, .a = parse_target(parser));
    parser_expect(parser, "in");
    node->b = parse_tuple(parser, false);
    Outside outside = open_scope(parser, node, false);
    declare(parser, node->a, USE_PARAMETER);
    if (parser_accept(parser, "if")) node->c = parse_expression(parser);
    if (parser_accept(parser, "recursive")) node->scope->frame = node->scope;

    Node *body = node->list = NEW_NODE(parser, NODE_BLOCK);
    open_scope(parser, body, false);
    node->variable = scope_use(parser->run, body->scope, make_string("loop"), USE_PARAMETER);
    parser->in_loop = true;
    body->list = parse_body(parser);
    close_scope(parser, outside);
    if (parser_accept(parser, "else")) body->next = parse_scoped_body(parser, NODE_BLOCK);
    parser_expect(parser, "endfor");
    return node;
}

static Node *parse_with(Parser *parser) {
    Node *node = NEW_NODE(parser, NODE_BLOCK), **end = &node->a;
    while (parser->token.kind != TOKEN_CLOSE) {
        if (end != &node->a) parser_expect(parser, ",");
        Node *target = parse_target(parser);
        parser_expect(parser, "=");
        end = append_node(end, NEW_NODE(parser, NODE_SET, .a = target, .b = parse_expression(parser)));
    }
    Outside outside = open_scope(parser, node, false);
    for (Node *set = node->a; set; set = set->next) declare(parser, set->a, USE_PARAMETER);
    node->list = parse_body(parser);
    close_scope(parser, outside);
    parser_expect(parser, "endwith");
    return node;
}

static void parse_parameters(Parser *parser, Node *macro) {
    parser_expect(parser, "(");
    for (Node **end = &macro->a; !parser_accept(parser, ")");) {
        if (macro->a) parser_expect(parser, ",");
        Node *parameter = parse_target_name(parser);
        declare(parser, parameter, USE_PARAMETER);
        if (parser_accept(parser, "=")) parameter->a = parse_expression(parser);
        end = append_node(end, parameter);
    }
}

/* A macro takes these three only if its body names them. They become parameters behind the declared ones. */
static void parse_macro_body(Parser *parser, Node *macro, const char *end_tag) {
    static const struct {
        const char *name;
        Takes takes;
    } specials[] = {{"caller", TAKES_KEYWORD}, {"varargs", TAKES_LIST}, {"kwargs", TAKES_DICT}};
    macro->list = parse_body(parser);
    parser_expect(parser, end_tag);
    Node **end = &macro->a;
    while (*end) end = &(*end)->next;
    for (size_t i = 0; i < COUNT_OF(specials); i++) {
        Value name = make_string(specials[i].name);
        const Variable *first_use = NULL;
        for (const Scope *scope = macro->scope; scope && !first_use; scope = scope->next) {
            run_charge(parser->run, 1 + scope->variable_count);
            first_use = scope_find(scope, name);
        }
        if (!first_use || first_use->assigned) continue;
        end =
            append_node(end, NEW_NODE(parser, NODE_NAME, .takes = specials[i].takes, .value = name,
                                      .variable = scope_use(parser->run, macro->scope, name, USE_PARAMETER)));
    }
}

static Node *parse_macro(Parser *parser) {
    Node *name = parse_target_name(parser), *macro = NEW_NODE(parser, NODE_MACRO, .value = name->value);
    Outside outside = open_scope(parser, macro, true);
    parse_parameters(parser, macro);
    parse_macro_body(parser, macro, "endmacro");
    close_scope(parser, outside);
    return new_assignment(parser, name, macro);
}

/* The body becomes a macro, passed as the argument `caller`. */
static Node *parse_call(Parser *parser) {
    Node *macro = NEW_NODE(parser, NODE_MACRO, .value = make_string("caller"));
    Outside outside = open_scope(parser, macro, true);
    if (parser_at(parser, "(")) parse_parameters(parser, macro);
    parser->scope = outside.scope;
    Node *call = parse_expression(parser), **end = &call->list;
    if (call->kind != NODE_CALL) run_fail(parser->run, "'call' needs a call");
    parser->scope = macro->scope;
    parse_macro_body(parser, macro, "endcall");
    close_scope(parser, outside);
    while (*end) end = &(*end)->next;
    *end = NEW_NODE(parser, NODE_KEYWORD, .value = macro->value, .a = macro);
    return NEW_NODE(parser, NODE_PRINT, .a = call);
}

static Node *parse_statement(Parser *parser) {
    Value tag = parser_expect_name(parser);
    if (is_text(tag, "if")) return parse_if(parser);
    if (is_text(tag, "for")) return parse_for(parser);
    if (is_text(tag, "set")) return parse_set(parser);
    if (is_text(tag, "macro")) return parse_macro(parser);
    if (is_text(tag, "call")) return parse_call(parser);
    if (is_text(tag, "with")) return parse_with(parser);
    if (is_text(tag, "filter"))
        return NEW_NODE(parser, NODE_PRINT, .a = parse_filtered_capture(parser, true, "endfilter"));
    if (is_text(tag, "generation")) { /* transformers' mark for training masks */
        Node *block = parse_scoped_body(parser, NODE_BLOCK);
        parser_expect(parser, "endgeneration");
        return block;
    }
    if (!is_text(tag, "break") && !is_text(tag, "continue"))
        run_fail(parser->run, "the tag '%.*s' is not supported", QUOTED(tag));
    if (!parser->in_loop) run_fail(parser->run, "'%.*s' is not directly inside a loop", QUOTED(tag));
    return NEW_NODE(parser, is_text(tag, "break") ? NODE_BREAK : NODE_CONTINUE);
}

static bool at_end_of_body(const Parser *parser) {
    Value name = parser->token.value;
    return parser_at(parser, "else") || parser_at(parser, "elif") ||
           (parser->token.kind == TOKEN_NAME && name.size > 3 && memcmp(name.text, "end", 3) == 0);
}

static Node *parse_statements(Parser *parser) {
    Node *first = NULL, **end = &first;
    run_enter(parser->run);
    while (parser->token.kind != TOKEN_END) {
        Token token = parser_advance(parser);
        if (token.kind == TOKEN_STATEMENT && at_end_of_body(parser)) break;
        if (token.kind == TOKEN_TEXT) {
            Node *text = NEW_NODE(parser, NODE_LITERAL, .value = with_trust(token.value, TRUST_FULL));
            end = append_node(end, NEW_NODE(parser, NODE_PRINT, .a = text));
            continue;
        }
        end = append_node(end, token.kind == TOKEN_PRINT
                                   ? NEW_NODE(parser, NODE_PRINT, .a = parse_tuple(parser, true))
                                   : parse_statement(parser));
        expect_close(parser);
    }
    run_leave(parser->run);
    return first;
}

/* Jinja reads every kind of line end as \n, and drops the last one. */
static Value normalise(Run *run, Value source) {
    for (size_t at = 0; at < source.size;) {
        size_t start = at;
        uint32_t code = text_next(source, &at);
        if (code == UTF8_REPLACEMENT && !is_text(text_part(source, start, at), "\xEF\xBF\xBD"))
            run_fail(run, "the template is not UTF-8 text");
        if (code == '\r' && at < source.size && source.text[at] == '\n') continue;
        run->line += code == '\r' || code == '\n';
        if (at < source.size || (code != '\r' && code != '\n')) run_put_code(run, code == '\r' ? '\n' : code);
    }
    run_put(run, "", 1);
    source = text_since(run, 0);
    source.size--;
    return source;
}

static void compile(Run *run, void *context) {
    Parser *parser = context;
    JinjaTemplate *template = parser->template;
    parser->lexer.source = normalise(run, parser->lexer.source);
    parser->ahead = lexer_next(&parser->lexer);
    parser_advance(parser);
    template->context = RUN_NEW(run, Scope, 0);
    template->context->frame = parser->scope = parser->last_scope = template->context;
    template->root = NEW_NODE(parser, NODE_BLOCK);
    open_scope(parser, template->root, false);
    template->root->list = parse_statements(parser);
    if (parser->token.kind != TOKEN_END)
        run_fail(run, "'%.*s' belongs to no open statement", QUOTED(parser->token.value));
    if (parser->unknown) {
        run->line = parser->unknown->line;
        run_fail(run, "the filter or test '%.*s' is not supported", QUOTED(parser->unknown->value));
    }
    scope_link(run, template->context);
}

JinjaTemplate *jinja_compile(const char *source, size_t size, Error *error) {
    if (size > MAX_SOURCE_BYTES) {
        error_format(error, "line 1: the template has %zu bytes; the limit is %d", size, MAX_SOURCE_BYTES);
        return NULL;
    }
    JinjaTemplate *template = xcalloc(1, sizeof *template);
    Buffer scratch = {0};
    Run *run = &template->memory;
    *run = (Run){.out = &scratch, .error = error, .line = 1};
    Parser parser = {
        .run = run, .lexer = {.run = run, .source = make_text(source, size)}, .template = template};
    bool ok = run_guarded(run, compile, &parser);
    buffer_free(&scratch);
    *run = (Run){.chunks = run->chunks};
    if (ok) return template;
    jinja_free(template);
    return NULL;
}

void jinja_free(JinjaTemplate *template) {
    if (template) run_free(&template->memory);
    free(template);
}
