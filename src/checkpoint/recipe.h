/* What a checkpoint's quantization settings say of each module. The tensors on disk outrank it: it supplies
 * what they cannot show, and the formats of dummy weights. One thread at a time. */
#pragma once

#include "checkpoint/config.h"
#include "checkpoint/matrix.h"

typedef enum { ROLE_LINEAR, ROLE_HEAD, ROLE_EMBEDDING, ROLE_ROUTER } Role;

typedef enum { METHOD_NONE, METHOD_GPTQ, METHOD_AWQ, METHOD_COMPRESSED, METHOD_FP8, METHOD_MODELOPT } Method;

typedef struct {
    Method method;       /* METHOD_NONE: left in 16 bits */
    MatrixFormat format; /* a group of 0 means the whole row */
    int block_rows;      /* rows that share a scale; 0 if the scales are not in blocks */
    bool reordered;      /* the columns of a group are scattered */
} Scheme;

typedef struct Recipe Recipe;

/* Reads the settings in `model`, which is config.json, or in the files beside it. Refuses settings under
 * which the tensors would mean something that no reader implements. */
Recipe *recipe_open(Config model, const char *folder);
Scheme recipe_scheme(Recipe *recipe, const char *module, Role role);
bool recipe_is_gptq_v2(const Recipe *recipe);
void recipe_close(Recipe *recipe); /* NULL is allowed */
