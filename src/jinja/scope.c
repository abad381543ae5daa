#include "jinja/syntax.h"

enum { MAX_SCOPE_VARIABLES = 1000 };

Variable *scope_find(const Scope *scope, Value name) {
    Variable *variable = scope->variables;
    while (variable && !same_text(variable->name, name)) variable = variable->next;
    return variable;
}

Variable *scope_use(Run *run, Scope *scope, Value name, Use use) {
    Variable *variable = scope_find(scope, name);
    if (!variable) {
        if (++scope->variable_count > MAX_SCOPE_VARIABLES)
            run_fail(run, "a scope has more than %d variables", MAX_SCOPE_VARIABLES);
        variable = RUN_NEW(run, Variable, .name = name, .next = scope->variables, .fresh = use == USE_ASSIGN);
        scope->variables = variable;
    }
    variable->parameter |= use == USE_PARAMETER;
    variable->assigned |= use != USE_READ;
    return variable;
}

static void give_slot(Variable *variable, const Scope *scope) {
    variable->frame = scope->frame;
    variable->slot = scope->frame->slot_count++;
}

/* An assignment never reaches an outer scope: the inner variable starts as a copy. A fresh one hides the
 * caller's variable from the start, even from inner scopes that run before the assignment. */
static const Variable *find_outer(Run *run, Scope *context, const Scope *scope, const Variable *variable) {
    for (scope = scope->parent; scope != context; scope = scope->parent) {
        run_charge(run, 1 + scope->variable_count);
        const Variable *outer = scope_find(scope, variable->name);
        if (outer) return outer;
    }
    if (variable->fresh) return NULL;
    Variable *given = scope_use(run, context, variable->name, USE_PARAMETER);
    if (!given->frame) give_slot(given, context);
    return given;
}

void scope_link(Run *run, Scope *context) {
    for (Scope *scope = context->next; scope; scope = scope->next) {
        for (Variable *variable = scope->variables; variable; variable = variable->next) {
            const Variable *outer = variable->parameter ? NULL : find_outer(run, context, scope, variable);
            if (outer && !variable->assigned) {
                variable->frame = outer->frame;
                variable->slot = outer->slot;
            } else {
                give_slot(variable, scope);
                variable->outer = outer;
                scope->needs_entry |= !variable->parameter;
            }
        }
    }
}
