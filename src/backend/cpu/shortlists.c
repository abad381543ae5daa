#include "backend/cpu/shortlists.h"

#include <float.h>
#include <string.h>

#include "backend/noise.h"
#include "base/memory.h"

static void start_list(Shortlist *list) {
    *list = (Shortlist){0};
    for (int i = 0; i < MAX_SHORTLIST_TOP_K; i++) list->top_logits[i] = -INFINITY;
}

static void add_top_logit(Shortlist *list, int top_k, float logit) {
    if (top_k <= 0 || !(logit > list->top_logits[top_k - 1])) return;
    int at = top_k - 1;
    for (; at > 0 && logit > list->top_logits[at - 1]; at--) list->top_logits[at] = list->top_logits[at - 1];
    list->top_logits[at] = logit;
}

/* Unless a token at least as likely beats it. It replaces those that it beats. */
static void add_contender(Shortlist *list, Contender added) {
    Contender *all = list->contenders;
    int count = (int)list->count, before = 0, after = count;
    for (int i = 0; i < count; i++)
        if (all[i].logit >= added.logit && all[i].score >= added.score) return;
    while (before < count && all[before].score > added.score) before++;
    while (after > before && all[after - 1].logit > added.logit) after--;
    if (before + count - after == MAX_CONTENDERS) {
        if (!before) return;
        before--;
    }
    memmove(all + before + 1, all + after, (count - after) * sizeof *all);
    all[before] = added;
    list->count = (float)(before + 1 + count - after);
}

static float scaled_logit(OwnLogits own, int i) {
    return own.logits[i] == -INFINITY
               ? -INFINITY
               : fmaxf(fminf(own.logits[i] / own.sampling->temperature, FLT_MAX), -FLT_MAX);
}

void shortlist_make(OwnLogits own, int position, Shortlist *list) {
    uint64_t key = noise_key(own.sampling->seed, position);
    start_list(list);
    for (int i = 0; i < own.count; i++) {
        int token = own.first + i;
        float logit = scaled_logit(own, i);
        add_top_logit(list, own.sampling->top_k, logit);
        add_contender(list, (Contender){(float)token, logit, logit + gumbel_noise(key, token)});
    }
}

/* Returns the least logit that is kept. */
static float merge_lists(const Sampling *sampling, const Shortlist *lists, int ranks, Shortlist *merged) {
    float largest = -INFINITY;
    start_list(merged);
    for (const Shortlist *list = lists; list < lists + ranks; list++) {
        largest = MAX(largest, list->contenders[(int)list->count - 1].logit);
        for (int i = 0; i < sampling->top_k; i++) add_top_logit(merged, sampling->top_k, list->top_logits[i]);
    }
    float least = sampling->min_p > 0 ? largest + logf(sampling->min_p) : -INFINITY;
    if (sampling->top_k > 0) least = MAX(least, merged->top_logits[sampling->top_k - 1]);
    for (const Shortlist *list = lists; list < lists + ranks; list++)
        for (int i = 0; i < (int)list->count; i++)
            if (list->contenders[i].logit >= least) add_contender(merged, list->contenders[i]);
    return least;
}

void shortlist_weigh(OwnLogits own, const Shortlist *lists, int ranks, Shortlist *merged, Masses *masses) {
    *masses = (Masses){0};
    for (int rank = 0; rank < ranks; rank++) {
        if (!isnan(lists[rank].count)) continue;
        merged->count = NAN;
        return;
    }
    float least = merge_lists(own.sampling, lists, ranks, merged);
    int count = (int)merged->count;
    double all = 0, above[MAX_CONTENDERS] = {0};
    for (int i = 0; own.sampling->top_p < 1 && i < own.count; i++) {
        float logit = scaled_logit(own, i);
        if (logit < least) continue;
        float mass = expf(logit - merged->contenders[count - 1].logit);
        all += mass;
        for (int j = 0; j < count && logit > merged->contenders[j].logit; j++) above[j] += mass;
    }
    masses->all = (float)all;
    for (int j = 0; j < count; j++) masses->above[j] = (float)above[j];
}
