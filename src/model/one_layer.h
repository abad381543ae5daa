/* One layer of a program as a program of its own, for one rank: small enough for the plain reference.
 * It has the layer's own weights, between the embedding and the head of the first few tokens. */
#pragma once

#include "base/arena.h"
#include "model/program.h"

enum { ONE_LAYER_VOCAB = 256, ONE_LAYER_OPS = 4 };

typedef struct {
    int layer;  /* as program_layer counts */
    int window; /* cuts a longer one, so that a short sequence reaches its edge */
    /* For comparing two devices. It narrows a wide dense MLP, and fixes the choice of experts and of blocks,
     * which rounding could otherwise tip. */
    bool for_comparison;
} OneLayerOptions;

/* The result points into `whole` and into `arena`. */
Program program_one_layer(const Program *whole, OneLayerOptions options, Arena *arena);
