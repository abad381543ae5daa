/* A compiled template: its tree, and where its variables live.
 *
 * Jinja settles scopes when it compiles, and so does this. A frame is an array of values, made for the
 * template and for each call of a macro or a recursive loop. Each variable is a slot of a frame. */
#pragma once

#include "jinja/builtins.h"
#include "jinja/jinja.h"

typedef struct Scope Scope;
typedef struct Variable Variable;
typedef struct Node Node;

/* A name as one scope uses it. */
struct Variable {
    Value name;
    Variable *next;
    bool parameter; /* bound by the statement that opens the scope */
    bool assigned;
    bool fresh;            /* its first use is an assignment that always runs */
    const Variable *outer; /* gives its first value, if it is assigned; or NULL */
    const Scope *frame;    /* the scope that owns the frame */
    int slot;
};

struct Scope {
    Scope *parent, *next; /* `next` lists all scopes, outer ones first */
    Scope *frame;         /* itself, or the nearest outer scope that has a frame */
    Variable *variables;
    int variable_count, slot_count;
    bool needs_entry; /* some variable must be set when the scope is entered */
};

/* Beside each kind, what its fields hold. A list of nodes is linked by `next`. */
typedef enum {
    NODE_LITERAL,     /* value */
    NODE_NAME,        /* value, variable */
    NODE_LIST,        /* list */
    NODE_TUPLE,       /* list */
    NODE_DICT,        /* list: key, value, key, value... */
    NODE_ATTRIBUTE,   /* a.value; builtin is the method of dictionaries with that name, or NULL */
    NODE_ITEM,        /* a[b] */
    NODE_SLICE,       /* a[b:c:list], each but a optional */
    NODE_CALL,        /* a(list) */
    NODE_KEYWORD,     /* the argument value=a */
    NODE_SPREAD,      /* the argument *a, or **a; takes */
    NODE_BUILTIN,     /* a|value(list) or a is value(list); builtin is NULL if there is no such name */
    NODE_NOT,         /* a */
    NODE_SIGN,        /* op a */
    NODE_AND,         /* a, b */
    NODE_OR,          /* a, b */
    NODE_OPERATOR,    /* a op b */
    NODE_COMPARISONS, /* a, then list: an op and an a for each link of the chain */
    NODE_CHOICE,      /* b if a else c; c is optional */
    NODE_CAPTURE,     /* the output of the statements in list; scope */
    NODE_MACRO,       /* value; list: the body; a: parameters, each a name with its default in a; scope */

    NODE_PRINT, /* a */
    NODE_IF,    /* a; list: the body; b: the statements of else; or c: the NODE_IF of elif */
    NODE_FOR,   /* for a in b if c; scope; list: two NODE_BLOCKs, the body and else; variable: loop */
    NODE_SET,   /* a = b */
    NODE_BLOCK, /* list; scope; a: the NODE_SETs of `with` */
    NODE_BREAK,
    NODE_CONTINUE,
} NodeKind;

/* What a parameter receives, or an argument with stars gives. */
typedef enum { TAKES_ONE, TAKES_KEYWORD, TAKES_LIST, TAKES_DICT } Takes;

struct Node {
    NodeKind kind;
    Operator op;
    Takes takes;
    int line;
    Value value;
    Node *a, *b, *c, *list, *next;
    Node *earlier; /* links all nodes of the template, newest first */
    Variable *variable;
    Scope *scope;
    const Builtin *builtin;
};

struct JinjaTemplate {
    Run memory;
    Scope *context; /* the names that come from the caller; its frame is the template's */
    Node *root, *newest;
};

/* scope.c */

typedef enum { USE_READ, USE_ASSIGN, USE_MAYBE_ASSIGN, USE_PARAMETER } Use;

Variable *scope_find(const Scope *scope, Value name); /* in that scope alone; or NULL */
Variable *scope_use(Run *run, Scope *scope, Value name, Use use);
void scope_link(Run *run, Scope *context); /* gives every variable its slot, once all uses are known */
