/* The workloads of `nibble bench suite`: what they are called, and how flags name them.
 * docs/benchmarks.md defines them. One thread. */
#pragma once

#include "cli/flags/flags.h"

typedef enum { WORK_DECODE, WORK_STEP, WORK_PREFILL, WORK_TURN, WORK_AGENTS, WORK_KINDS } WorkKind;

/* In each turn, an agent gets a reply of this length, and its history then grows by so much. */
enum { AGENT_REPLY_TOKENS = 200, AGENT_TURN_TOKENS = 1000 };

/* A number that the kind has no use for is 0. */
typedef struct {
    WorkKind kind;
    int streams; /* or agents */
    int context; /* tokens that a stream starts with */
    int added;   /* prompt tokens that the server has not seen */
    int output;  /* tokens that are timed */
    int turns;
    char name[80]; /* ends with the unit, as in "decode 8 x 32K, tokens/s" */
} Work;

typedef struct {
    Work *all; /* for the caller to free, after a failure as well */
    size_t count, capacity;
} WorkList;

/* Adds the work that the flags name, which may be none. */
bool work_add_named(WorkList *list, const Flags *flags, Error *error);

/* Adds the default list. For a server that drafts, it has steps in place of decoding. */
void work_add_defaults(WorkList *list, const Flags *flags, bool drafts);

/* The longest prompt and reply of the work, together. */
int64_t work_length(const Work *work);
