/* jinja_loops_over_field. Its rules are vLLM's, so that both give a template the same kind of content. */
#include "jinja/syntax.h"

typedef struct {
    const JinjaTemplate *template;
    const char *list, *field;
    List lists, items; /* names that stand for the list, or for one of its items */
    bool found;
} Search;

/* Looks through filters and slices. */
static const Node *source_of(const Node *node) {
    while (node->kind == NODE_BUILTIN || node->kind == NODE_SLICE) node = node->a;
    return node;
}

static Value dotted(Run *run, Value space, Value attribute) {
    return value_concatenate(run, value_concatenate(run, space, make_string(".")), attribute);
}

/* "a" or "a.b"; None for any other expression. */
static Value name_of(Run *run, const Node *node) {
    if (node->kind == NODE_NAME) return node->value;
    if (node->kind != NODE_ATTRIBUTE || node->a->kind != NODE_NAME) return make_none();
    return dotted(run, node->a->value, node->value);
}

static bool is_among(Run *run, const List *names, const Node *node) {
    return value_contains(run, list_value(names), name_of(run, node));
}

static void add_name(Run *run, List *names, Value name) {
    if (is_given(name) && !value_contains(run, list_value(names), name)) list_add(run, names, name);
}

static void follow_assignment(Run *run, List *lists, const Node *target, const Node *value) {
    if (is_among(run, lists, source_of(value))) add_name(run, lists, name_of(run, target));
    if (target->kind != NODE_NAME || value->kind != NODE_CALL || !is_text(value->a->value, "namespace"))
        return;
    for (const Node *argument = value->list; argument; argument = argument->next)
        if (argument->kind == NODE_KEYWORD && is_among(run, lists, source_of(argument->a)))
            add_name(run, lists, dotted(run, target->value, argument->value));
}

static bool is_field(Run *run, const Search *search, const Node *node) {
    node = source_of(node);
    const Node *key = node->kind == NODE_ITEM && node->b->kind == NODE_LITERAL ? node->b
                      : node->kind == NODE_ATTRIBUTE                           ? node
                                                                               : NULL;
    return key && is_text(key->value, search->field) && is_among(run, &search->items, node->a);
}

static bool passes_field(Run *run, const Search *search, const Node *call, const Node *macro, Value name) {
    const Node *parameter = macro->a;
    for (const Node *argument = call->list; argument; argument = argument->next) {
        bool by_name = argument->kind == NODE_KEYWORD;
        const Node *receiver = by_name ? argument : parameter;
        if (receiver && same_text(receiver->value, name) &&
            is_field(run, search, by_name ? argument->a : argument))
            return true;
        if (parameter) parameter = parameter->next;
    }
    return false;
}

/* Whether the variable that a loop reads is the field: by its name, or in a macro by what callers pass. */
static bool holds_field(Run *run, const Search *search, const Node *loop) {
    const Scope *frame = loop->scope->parent->frame;
    if (frame == search->template->context) return is_text(loop->b->value, search->field);
    const Node *macro = loop;
    while (macro && (macro->kind != NODE_MACRO || macro->scope != frame)) macro = macro->earlier;
    for (const Node *call = search->template->newest; macro && call; call = call->earlier) {
        run_charge(run, 1);
        if (call->kind == NODE_CALL && call->a->kind == NODE_NAME &&
            same_text(call->a->value, macro->value) && passes_field(run, search, call, macro, loop->b->value))
            return true;
    }
    return false;
}

static void search_template(Run *run, void *context) {
    Search *search = context;
    const Node *newest = search->template->newest;
    add_name(run, &search->lists, make_string(search->list));
    for (size_t known = 0; known < search->lists.count;) {
        known = search->lists.count;
        for (const Node *node = newest; node; node = node->earlier)
            if (node->kind == NODE_SET) follow_assignment(run, &search->lists, node->a, node->b);
    }
    for (const Node *node = newest; node; node = node->earlier)
        if (node->kind == NODE_FOR && is_among(run, &search->lists, source_of(node->b)))
            add_name(run, &search->items, name_of(run, node->a));
    for (const Node *node = newest; node && !search->found; node = node->earlier)
        search->found =
            node->kind == NODE_FOR && (is_field(run, search, node->b) ||
                                       (node->b->kind == NODE_NAME && holds_field(run, search, node)));
}

bool jinja_loops_over_field(const JinjaTemplate *template, const char *list, const char *field) {
    Error error;
    Run run = {.error = &error};
    Search search = {.template = template, .list = list, .field = field};
    bool found = run_guarded(&run, search_template, &search) && search.found;
    run_free(&run);
    return found;
}
