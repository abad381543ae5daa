/* The columns of a state are independent, so a few registers' worth are read and then updated while they are
 * in the nearest cache. */
#pragma once

#include "backend/cpu/simd/vectors.h"

enum { DELTA_REGISTERS = 4 };

SPECIALIZED void delta_columns(int registers, Floats state, int first, const DeltaToken *token, float *out) {
    Reals changes[DELTA_REGISTERS], outs[DELTA_REGISTERS];
    for (int j = 0; j < registers; j++) changes[j] = outs[j] = splat(0);
    for (int i = 0; i < state.rows; i++) {
        const float *row = floats_row(state, i) + first;
        Reals decayed_k = splat(token->k[i] * token->decays[i]);
        for (int j = 0; j < registers; j++) changes[j] = fused(load(row + j * LANES), decayed_k, changes[j]);
    }
    for (int j = 0; j < registers; j++)
        changes[j] = (load(token->v + first + j * LANES) - changes[j]) * token->beta;
    for (int i = 0; i < state.rows; i++) {
        float *row = floats_row(state, i) + first;
        Reals k = splat(token->k[i]), q = splat(token->q[i]), decay = splat(token->decays[i]);
        for (int j = 0; j < registers; j++) {
            Reals updated = fused(k, changes[j], decay * load(row + j * LANES));
            save(row + j * LANES, updated);
            outs[j] = fused(q, updated, outs[j]);
        }
    }
    for (int j = 0; j < registers; j++) save(out + first + j * LANES, outs[j]);
}

static void delta_rule(Floats state, const DeltaToken *token, float *out) {
    int width = (int)state.stride, first = 0;
    for (; first + DELTA_REGISTERS * LANES <= width; first += DELTA_REGISTERS * LANES)
        delta_columns(DELTA_REGISTERS, state, first, token, out);
    for (; first < width; first += LANES) delta_columns(1, state, first, token, out);
}
