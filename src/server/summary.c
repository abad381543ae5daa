#include "server/summary.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/words.h"

static void add_reason(Summary *summary, const char *reason) {
    char *list = summary->finish_reasons;
    if (!reason || is_listed(list, ", ", reason)) return;
    size_t size = strlen(list);
    (void)snprintf(list + size, sizeof summary->finish_reasons - size, "%s%s", size ? ", " : "", reason);
}

Summary summary_make(const Choice *choices, int count, const RequestTimes *times, double now) {
    Summary summary = {.prompt = -1,
                       .cached = -1,
                       .output = -1,
                       .first_token_seconds = -1,
                       .tokens_per_second = -1,
                       .seconds = now - times->arrived,
                       .ended_at = now};
    if (!count) return summary;
    Usage usage = choices_usage(choices, count);
    int64_t decoded = usage.output; /* a choice's first token comes from its prompt's step */
    for (int i = 0; i < count; i++) {
        decoded -= choices[i].output.count > 0;
        add_reason(&summary, choice_finish_reason(&choices[i]));
    }
    summary.prompt = usage.prompt;
    summary.output = usage.output;
    if (usage.output || *summary.finish_reasons) summary.cached = usage.cached;
    if (usage.output) summary.first_token_seconds = times->first_token - times->arrived;
    if (decoded && times->last_token > times->first_token)
        summary.tokens_per_second = (double)decoded / (times->last_token - times->first_token);
    return summary;
}

void summary_describe(const Summary *summary, Buffer *out) {
    buffer_printf(out, "%" PRId64 " tokens in", summary->prompt);
    if (summary->cached >= 0) buffer_printf(out, " (%" PRId64 " cached)", summary->cached);
    buffer_printf(out, ", %" PRId64 " out; ", summary->output);
    if (summary->first_token_seconds >= 0)
        buffer_printf(out, "first token in %.3f s, ", summary->first_token_seconds);
    if (summary->tokens_per_second >= 0) buffer_printf(out, "%.1f tokens/s, ", summary->tokens_per_second);
    buffer_printf(out, "%.3f s in all", summary->seconds);
    if (*summary->finish_reasons) buffer_printf(out, "; %s", summary->finish_reasons);
}
