#include "cli/perplexity/statistics.h"

#include <math.h>

#include "base/memory.h"
#include "base/samples.h"

/* Neighbouring tokens are not independent, so the error comes from the spread between runs of so many. */
enum { BATCH_TOKENS = 64 };

/* The exponential of their mean, by the method of batch means. It frees the losses. */
static Estimate exp_of_mean(Samples *losses) {
    double count = (double)losses->count;
    double total = 0;
    for (size_t i = 0; i < losses->count; i++) total += losses->values[i];
    double mean = total / count;
    double squares = 0;
    double batches = 0;
    for (size_t first = 0; first < losses->count; first += BATCH_TOKENS) {
        double deviation = 0;
        for (size_t i = first; i < MIN(first + BATCH_TOKENS, losses->count); i++)
            deviation += losses->values[i] - mean;
        squares += deviation * deviation;
        batches++;
    }
    free(losses->values);
    double error = batches > 1 ? sqrt(squares * batches / (batches - 1)) / count : NAN;
    return (Estimate){.value = exp(mean), .error = exp(mean) * error};
}

Estimate statistics_perplexity(const TokenScores *scores) {
    Samples losses = {0};
    for (size_t i = 0; i < scores->count; i++) samples_add(&losses, -scores->all[i].logprob);
    return exp_of_mean(&losses);
}

Comparison statistics_compare(const TokenScores *scores, const TokenScores *reference) {
    Samples extra_losses = {0};
    Samples distances = {0};
    double capped_total = 0;
    double same_top = 0;
    for (size_t i = 0; i < scores->count; i++) {
        double difference = reference->all[i].logprob - scores->all[i].logprob;
        samples_add(&extra_losses, difference);
        samples_add(&distances, fabs(difference));
        capped_total += fmin(fabs(difference), 1);
        same_top += scores->all[i].top_token == reference->all[i].top_token;
    }
    Comparison comparison = {.ratio = exp_of_mean(&extra_losses),
                             .mean_distance = capped_total / (double)scores->count,
                             .distance_p99 = samples_percentile(&distances, 99),
                             .same_top_share = same_top / (double)scores->count};
    free(distances.values);
    return comparison;
}
