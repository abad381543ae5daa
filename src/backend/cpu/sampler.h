/* From one row of logits to a token and its logprobs, as step.h defines them. Any thread. A NaN logit counts
 * as impossible; if every token is impossible, token 0 is sampled. */
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/slots.h"

size_t sampler_scratch_bytes(int vocab);

/* Samples the token for `position` of the slot, whose history is complete below it. `mask` may be NULL. */
int sampler_sample(const Kernels *kernels, const float *logits, int vocab, const Slot *slot, int position,
                   const uint32_t *mask, void *scratch);

/* In place: the mask, the biases, the bans and the penalties. */
void sampler_adjust(float *logits, int vocab, const Slot *slot, int position, const uint32_t *mask,
                    void *scratch);

/* The same token under no setting but the seed and the temperature. */
int sampler_draft(const Kernels *kernels, const float *logits, int vocab, const Slot *slot, int position,
                  void *scratch);

/* For ranks that share the vocabulary, unless needs_whole_row(). Each nominates its winner among logits that
 * are -inf but for its own, and all elect the same one of the nominees, which come in the order of the
 * tokens. A nominee is all floats, so that a sum with zeros can carry it; every token's id fits one. */
typedef struct {
    float token, logit;
} Nominee;

Nominee sampler_nominate(const Kernels *kernels, const float *logits, int vocab, const Slot *slot,
                         int position, const uint32_t *mask, bool drafts, void *scratch);
int sampler_elect(const Nominee *nominees, int count, const Slot *slot, int position);

/* Scores a token and lists the `top` likeliest. Places beyond the vocabulary get token 0 and -inf. */
TokenLogprob sampler_score(const Kernels *kernels, const float *logits, int vocab, int token, int top,
                           TopLogprob *alternatives);
