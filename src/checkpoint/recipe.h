/* What a checkpoint's quantization settings say of each module. The tensors on disk outrank it: it supplies
 * what they cannot show, and the formats of dummy weights. One thread at a time. */
#pragma once

#include "checkpoint/rules.h"

typedef struct {
    CodeType plain_code; /* the model's own 16-bit type */

    /* A format's read_settings fills in the rest. */
    Rules *rules;
    Scheme usual; /* where no rule matches */
    bool packs_head, packs_embedding;
    Rules *only; /* if set, a linear that it does not match is plain */
    bool gptq_v2;

    /* A bit for each CodeType that some scheme pairs with activations of 8 bits or fewer, or with wider ones.
     */
    unsigned narrow_input_codes, wide_input_codes;
} Recipe;

static inline void recipe_declare_inputs(Recipe *recipe, CodeType code, bool narrow) {
    *(narrow ? &recipe->narrow_input_codes : &recipe->wide_input_codes) |= 1U << code;
}

/* Reads the settings in `model`, which is config.json, or in the files beside it. Refuses settings under
 * which the tensors would mean something that no reader implements. */
Recipe *recipe_open(Config model, const char *folder);
Scheme recipe_scheme(Recipe *recipe, const char *module, Role role);
void recipe_close(Recipe *recipe); /* NULL is allowed */
