/* An ordered list of rules from module names to schemes. The first rule that matches wins. */
#pragma once

#include "checkpoint/config.h"
#include "checkpoint/matrix.h"

typedef enum { ROLE_LINEAR, ROLE_HEAD, ROLE_EMBEDDING, ROLE_ROUTER } Role;

/* How the settings say that a module is stored. */
typedef struct {
    const struct WeightFormat *method; /* whose settings these are; NULL if it is left in 16 bits */
    MatrixFormat format;               /* a group of 0 means the whole row */
    int block_rows;                    /* rows that share a scale; 0 if the scales are not in blocks */
    bool reordered;                    /* the columns of a group are scattered */
} Scheme;

#define PLAIN_SCHEME ((Scheme){0})

typedef enum {
    MATCH_NAME,
    MATCH_PART,  /* a substring */
    MATCH_GLOB,  /* with * wildcards */
    MATCH_REGEX, /* anchored at the start only; also tried on the names that vLLM gives to fused modules */
    MATCH_CLASS, /* "Linear" or "Embedding" */
} MatchKind;

typedef struct Rules Rules;

Rules *rules_open(void);
void rules_add(Rules *rules, Config source, MatchKind kind, const char *text, Scheme scheme);
const Scheme *rules_match(Rules *rules, const char *module, Role role); /* or NULL */
void rules_close(Rules *rules);
