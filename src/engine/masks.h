/* What a constrained sequence may sample in the rows of one entry. On the engine's thread. */
#pragma once

#include "engine/sequence.h"

/* Fills masks [rows][mask_words], for the next token and for the one after each draft, and returns how many
 * it filled. It stops after a mask that rules out its draft, and at one that leaves nothing to sample. */
int masks_fill(const Sequence *sequence, int rows, int vocab, uint32_t *masks);
