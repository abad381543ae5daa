/* Walks the tree. */
#include "base/memory.h"
#include "jinja/syntax.h"

typedef struct Frame Frame;

struct Frame {
    const Scope *scope;
    Frame *outer;
    Value slots[];
};

/* A macro or a recursive loop, with the frame that it was defined in. */
struct Closure {
    const Node *node;
    Frame *frame;
};

typedef enum { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } Flow;

static Value evaluate_compound(Run *run, Frame *frame, const Node *node);
static Flow execute(Run *run, Frame *frame, const Node *node);
static Flow run_loop(Run *run, Frame *outer, const Node *node, Value items, uint32_t depth);

static Frame *new_frame(Run *run, const Scope *scope, Frame *outer) {
    Frame *frame = run_allocate(run, 1, sizeof *frame + scope->slot_count * sizeof(Value));
    *frame = (Frame){scope, outer};
    memset(frame->slots, 0, scope->slot_count * sizeof(Value));
    return frame;
}

static Value *slot_of(Frame *frame, const Variable *variable) {
    while (frame->scope != variable->frame) frame = frame->outer;
    return &frame->slots[variable->slot];
}

static inline Value read_variable(Frame *frame, const Variable *variable) {
    const Value *slot = slot_of(frame, variable);
    return slot->kind == KIND_ABSENT ? make_undefined(variable->name) : *slot;
}

/* Half of all nodes are literals and names, which need no call. */
static inline Value evaluate(Run *run, Frame *frame, const Node *node) {
    if (node->kind != NODE_LITERAL && node->kind != NODE_NAME) return evaluate_compound(run, frame, node);
    run_charge(run, 1);
    return node->kind == NODE_LITERAL ? node->value : read_variable(frame, node->variable);
}

static void enter_scope(Run *run, Frame *frame, const Scope *scope) {
    if (!scope->needs_entry) return;
    run_charge(run, scope->variable_count / 4);
    for (const Variable *variable = scope->variables; variable; variable = variable->next)
        if (variable->assigned && !variable->parameter)
            frame->slots[variable->slot] = variable->outer ? *slot_of(frame, variable->outer) : (Value){0};
}

static size_t count_nodes(const Node *node) {
    size_t count = 0;
    for (; node; node = node->next) count++;
    return count;
}

static void set_attribute(Run *run, Value space, Value name, Value value) {
    if (space.kind != KIND_NAMESPACE) fail_type(run, "a namespace", space);
    Value *slot = (Value *)dict_find(run, *space.cell, name); /* A namespace shares its pairs with nothing. */
    if (slot) {
        *slot = value;
        return;
    }
    size_t count = 2 * (size_t)space.cell->size;
    List pairs = {(Value *)space.cell->items, count, count};
    dict_put(run, &pairs, name, value);
    *space.cell = dict_value(&pairs);
}

static void assign(Run *run, Frame *frame, const Node *target, Value value) {
    if (target->kind == NODE_NAME) {
        *slot_of(frame, target->variable) = value;
    } else if (target->kind == NODE_ATTRIBUTE) {
        set_attribute(run, read_variable(frame, target->a->variable), target->value, value);
    } else {
        Value list = value_iterate(run, value);
        size_t count = count_nodes(target->list), i = 0;
        run_charge(run, count);
        if (list.size != count) run_fail(run, "cannot unpack %u values into %zu names", list.size, count);
        for (const Node *item = target->list; item; item = item->next)
            assign(run, frame, item, list.items[i++]);
    }
}

static void bind_parameters(Run *run, Frame *frame, const Node *macro, Arguments arguments) {
    Value rest = arguments.positional, named = arguments.named;
    List unused = {0};
    run_charge(run, count_nodes(macro->a));
    for (size_t i = 0; i < named.size; i++) {
        const Node *parameter = macro->a;
        for (size_t index = 0; parameter; parameter = parameter->next, index++) {
            bool is_open =
                parameter->takes == TAKES_ONE ? index >= rest.size : parameter->takes == TAKES_KEYWORD;
            if (is_open && value_equal(run, parameter->value, named.items[2 * i])) break;
        }
        if (parameter)
            assign(run, frame, parameter, named.items[2 * i + 1]);
        else
            dict_put(run, &unused, named.items[2 * i], named.items[2 * i + 1]);
    }
    for (const Node *parameter = macro->a; parameter; parameter = parameter->next) {
        if (parameter->takes == TAKES_ONE && rest.size) {
            assign(run, frame, parameter, *rest.items++);
            rest.size--;
        } else if (parameter->takes == TAKES_LIST) {
            Value *items = run_copy(run, rest.items, rest.size * sizeof *items);
            assign(run, frame, parameter, make_items(KIND_TUPLE, items, rest.size));
            rest.size = 0;
        } else if (parameter->takes == TAKES_DICT) {
            assign(run, frame, parameter, dict_value(&unused));
            unused.count = 0;
        }
    }
    if (rest.size || unused.count)
        run_fail(run, "the macro '%.*s' was given an argument that it does not take", QUOTED(macro->value));
}

static Value call_macro(Run *run, const Closure *closure, Arguments arguments) {
    const Node *macro = closure->node;
    Frame *frame = new_frame(run, macro->scope, closure->frame);
    bind_parameters(run, frame, macro, arguments);
    enter_scope(run, frame, macro->scope);
    for (const Node *parameter = macro->a; parameter; parameter = parameter->next)
        if (parameter->a && slot_of(frame, parameter->variable)->kind == KIND_ABSENT)
            assign(run, frame, parameter, evaluate(run, frame, parameter->a));
    size_t mark = run->out->size;
    execute(run, frame, macro->list);
    return text_since(run, mark);
}

static Value call(Run *run, Value callee, Arguments arguments) {
    if (callee.kind == KIND_MACRO) return call_macro(run, callee.closure, arguments);
    if (callee.kind == KIND_FUNCTION)
        return builtin_call(run, callee.function->builtin, callee.function->self, arguments);
    if (callee.kind != KIND_LOOP || !callee.loop->recursion) fail_type(run, "something to call", callee);
    if (arguments.positional.size != 1 || arguments.named.size) run_fail(run, "loop takes one argument");
    const Closure *closure = callee.loop->recursion;
    size_t mark = run->out->size;
    run_loop(run, closure->frame, closure->node, arguments.positional.items[0], callee.loop->depth + 1);
    return text_since(run, mark);
}

static void spread(Run *run, Value value, Takes takes, List *positional, List *named) {
    if (takes == TAKES_LIST) {
        Value list = value_iterate(run, value);
        for (size_t i = 0; i < list.size; i++) list_add(run, positional, list.items[i]);
        return;
    }
    if (value.kind != KIND_DICT) fail_type(run, "a dictionary", value);
    for (size_t i = 0; i < value.size; i++)
        dict_put(run, named, need_string(run, value.items[2 * i]), value.items[2 * i + 1]);
}

/* Short lists of arguments stay on the stack, so whatever keeps such a list must copy it. */
static __attribute__((noinline)) Value evaluate_call(Run *run, Frame *frame, const Node *node) {
    Value subject = evaluate(run, frame, node->a), room[2][4];
    List positional = {room[0], 0, COUNT_OF(room[0])}, named = {room[1], 0, COUNT_OF(room[1])};
    for (const Node *argument = node->list; argument; argument = argument->next) {
        if (argument->kind == NODE_KEYWORD)
            dict_put(run, &named, argument->value, evaluate(run, frame, argument->a));
        else if (argument->kind == NODE_SPREAD)
            spread(run, evaluate(run, frame, argument->a), argument->takes, &positional, &named);
        else
            list_add(run, &positional, evaluate(run, frame, argument));
    }
    Arguments arguments = {list_value(&positional), dict_value(&named)};
    run->line = node->line;
    if (node->kind == NODE_CALL) return call(run, subject, arguments);
    if (!node->builtin) run_fail(run, "the filter or test '%.*s' is not supported", QUOTED(node->value));
    return builtin_call(run, node->builtin, subject, arguments);
}

static Value evaluate_collection(Run *run, Frame *frame, const Node *node) {
    List items = {.capacity = count_nodes(node->list)};
    items.items = run_allocate(run, items.capacity, sizeof(Value));
    for (const Node *item = node->list; item; item = item->next)
        list_add(run, &items, evaluate(run, frame, item));
    if (node->kind != NODE_DICT)
        return make_items(node->kind == NODE_LIST ? KIND_LIST : KIND_TUPLE, items.items, items.count);
    List pairs = {items.items, 0, items.capacity}; /* in place: dropping a repeated key only shortens it */
    for (size_t i = 0; i < items.count; i += 2) dict_put(run, &pairs, items.items[i], items.items[i + 1]);
    return dict_value(&pairs);
}

static Value evaluate_slice(Run *run, Frame *frame, const Node *node, Value object) {
    const Node *nodes[] = {node->b, node->c, node->list};
    Value bounds[3];
    for (size_t i = 0; i < COUNT_OF(bounds); i++)
        bounds[i] = nodes[i] ? evaluate(run, frame, nodes[i]) : make_none();
    return value_slice(run, object, bounds[0], bounds[1], bounds[2]);
}

static Value evaluate_comparisons(Run *run, Frame *frame, const Node *link, Value left) {
    for (; link; link = link->next) {
        Value right = evaluate(run, frame, link->a);
        if (!value_operate(run, link->op, left, right).integer) return make_bool(false);
        left = right;
    }
    return make_bool(true);
}

/* The nodes that begin by evaluating `a`. */
static Value evaluate_operation(Run *run, Frame *frame, const Node *node) {
    Value a = evaluate(run, frame, node->a);
    run->line = node->line;
    switch (node->kind) {
    case NODE_ATTRIBUTE:
        return a.kind == KIND_DICT && !node->builtin ? dict_attribute(run, a, node->value)
                                                     : value_attribute(run, a, node->value);
    case NODE_ITEM: return value_item(run, a, evaluate(run, frame, node->b));
    case NODE_SLICE: return evaluate_slice(run, frame, node, a);
    case NODE_NOT: return make_bool(!value_truth(a));
    case NODE_SIGN: return value_negate(run, node->op == OP_ADD ? value_negate(run, a) : a);
    case NODE_AND: return value_truth(a) ? evaluate(run, frame, node->b) : a;
    case NODE_OR: return value_truth(a) ? a : evaluate(run, frame, node->b);
    case NODE_OPERATOR: return value_operate(run, node->op, a, evaluate(run, frame, node->b));
    case NODE_COMPARISONS: return evaluate_comparisons(run, frame, node->list, a);
    default:
        CHECK(node->kind == NODE_CHOICE);
        if (value_truth(a)) return evaluate(run, frame, node->b);
        return node->c ? evaluate(run, frame, node->c) : make_undefined(make_none());
    }
}

static Flow run_block(Run *run, Frame *frame, const Node *block) {
    enter_scope(run, frame, block->scope);
    execute(run, frame, block->a);
    return execute(run, frame, block->list);
}

static Value evaluate_compound(Run *run, Frame *frame, const Node *node) {
    Value value;
    run_enter(run);
    switch (node->kind) {
    case NODE_LIST:
    case NODE_TUPLE:
    case NODE_DICT: value = evaluate_collection(run, frame, node); break;
    case NODE_CALL:
    case NODE_BUILTIN: value = evaluate_call(run, frame, node); break;
    case NODE_MACRO:
        value = (Value){.kind = KIND_MACRO, .closure = RUN_NEW(run, Closure, node, frame)};
        break;
    case NODE_CAPTURE: {
        size_t mark = run->out->size;
        run_block(run, frame, node);
        value = text_since(run, mark);
        break;
    }
    default: value = evaluate_operation(run, frame, node);
    }
    run_leave(run);
    return value;
}

static Value keep_matching(Run *run, Frame *frame, const Node *node, Value list) {
    List kept = {0};
    for (size_t i = 0; i < list.size; i++) {
        assign(run, frame, node->a, list.items[i]);
        if (value_truth(evaluate(run, frame, node->c))) list_add(run, &kept, list.items[i]);
    }
    return list_value(&kept);
}

static Flow run_loop(Run *run, Frame *outer, const Node *node, Value items, uint32_t depth) {
    bool recursive = node->scope->frame == node->scope;
    Frame *frame = recursive ? new_frame(run, node->scope, outer) : outer;
    Loop *loop = RUN_NEW(run, Loop, .items = value_iterate(run, items), .depth = depth);
    if (recursive) loop->recursion = RUN_NEW(run, Closure, node, outer);
    if (node->c) loop->items = keep_matching(run, frame, node, loop->items);
    bool finished_one = false; /* Jinja runs `else` unless some pass reached the end of the body. */
    for (uint32_t i = 0; i < loop->items.size; i++) {
        loop->index = i;
        assign(run, frame, node->a, loop->items.items[i]);
        *slot_of(frame, node->variable) = (Value){.kind = KIND_LOOP, .loop = loop};
        Flow flow = run_block(run, frame, node->list);
        finished_one |= flow == FLOW_ON;
        if (flow == FLOW_BREAK) break;
    }
    return !finished_one && node->list->next ? run_block(run, outer, node->list->next) : FLOW_ON;
}

static Flow run_if(Run *run, Frame *frame, const Node *node) {
    for (;; node = node->c) {
        if (value_truth(evaluate(run, frame, node->a))) return execute(run, frame, node->list);
        if (!node->c) return execute(run, frame, node->b);
    }
}

static Flow execute(Run *run, Frame *frame, const Node *node) {
    Flow flow = FLOW_ON;
    run_enter(run);
    for (; node && flow == FLOW_ON; node = node->next) {
        run->line = node->line;
        switch (node->kind) {
        case NODE_PRINT: value_print(run, evaluate(run, frame, node->a)); break;
        case NODE_SET: assign(run, frame, node->a, evaluate(run, frame, node->b)); break;
        case NODE_IF: flow = run_if(run, frame, node); break;
        case NODE_FOR: flow = run_loop(run, frame, node, evaluate(run, frame, node->b), 0); break;
        case NODE_BLOCK: flow = run_block(run, frame, node); break;
        default: flow = node->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
        }
    }
    run_leave(run);
    return flow;
}

typedef struct {
    const JinjaTemplate *template;
    const json_t *variables;
} Job;

static void render(Run *run, void *context) {
    const Job *job = context;
    const Scope *scope = job->template->context;
    Frame *frame = new_frame(run, scope, NULL);
    for (const Variable *variable = scope->variables; variable; variable = variable->next) {
        const json_t *given = json_object_getn(job->variables, variable->name.text, variable->name.size);
        const Builtin *global = given ? NULL : builtin_find(global_functions, variable->name);
        if (given) frame->slots[variable->slot] = value_from_json(run, given);
        if (global) frame->slots[variable->slot] = make_function(run, global, make_none());
    }
    execute(run, frame, job->template->root);
}

bool jinja_render(const JinjaTemplate *template, const json_t *variables, Buffer *out, Error *error) {
    size_t start = out->size;
    Run run = {.out = out, .error = error};
    bool ok = run_guarded(&run, render, &(Job){template, variables});
    run_free(&run);
    if (!ok) buffer_truncate(out, start);
    return ok;
}

uint8_t *jinja_render_traced(const JinjaTemplate *template, const json_t *variables, TrustedString *trusted,
                             size_t trusted_count, Buffer *out, Error *error) {
    CHECK(out->size == 0);
    trust_sort(trusted, trusted_count);
    Run run = {.out = out, .error = error, .trusted = trusted, .trusted_count = trusted_count};
    uint8_t *trust = NULL;
    if (run_guarded(&run, render, &(Job){template, variables})) {
        trust_catch_up(&run, 0);
        trust = run.trust;
        run.trust = NULL;
    } else {
        buffer_truncate(out, 0);
    }
    run_free(&run);
    return trust;
}

bool jinja_reads(const JinjaTemplate *template, const char *name) {
    return scope_find(template->context, make_string(name));
}
