#include "server/stats_log.h"

#include "base/buffer.h"
#include "base/log.h"

enum { FEWEST_TO_JUDGE = 100 }; /* verifying entries */

static double per(uint64_t count, uint64_t whole) { return whole ? (double)count / (double)whole : 0; }

/* Only an empty cache reads as 0%. */
static void describe_share(Buffer *line, double share) {
    if (share > 0 && share < 0.01)
        buffer_puts(line, "<1%");
    else
        buffer_printf(line, "%.0f%%", 100 * share);
}

static DraftStats drafts_since(DraftStats now, const DraftStats *then) {
    now.steps -= then->steps;
    now.entries -= then->entries;
    now.with_drafts -= then->with_drafts;
    now.drafted -= then->drafted;
    now.accepted -= then->accepted;
    now.seconds -= then->seconds;
    now.plain_seconds -= then->plain_seconds;
    for (int i = 0; i < MAX_DRAFTS; i++) now.accepted_at[i] -= then->accepted_at[i];
    return now;
}

static void describe_drafts(Buffer *line, const DraftStats *stats) {
    buffer_printf(line, "; %.2f tokens a step", 1 + per(stats->accepted, stats->entries));
    if (!stats->drafted) return;
    buffer_printf(line, ", %.0f%% of drafts accepted (by position",
                  100 * per(stats->accepted, stats->drafted));
    for (int i = 0; i == 0 || (i < MAX_DRAFTS && stats->accepted_at[i]); i++)
        buffer_printf(line, " %.0f%%", 100 * per(stats->accepted_at[i], stats->with_drafts));
    buffer_printf(line, "), an estimated %.2f times as fast as without",
                  stats->plain_seconds / stats->seconds);
}

static void describe_tiers(Buffer *line, const EngineStats *now, const EngineStats *then) {
    uint64_t queries = now->prefix_queries - then->prefix_queries;
    buffer_puts(line, "; cache ");
    describe_share(line, now->cache_use);
    buffer_puts(line, " in use");
    for (Tier tier = TIER_DEVICE; tier < TIER_COUNT; tier++) {
        if (!now->tiers[tier].pages) continue;
        buffer_printf(line, "%s %s ", tier == TIER_DEVICE ? "; prefixes:" : ",", tier_name(tier));
        describe_share(line, per(now->tiers[tier].cached_pages, now->tiers[tier].pages));
    }
    for (Tier tier = TIER_DEVICE; queries && tier < TIER_COUNT; tier++)
        if (now->tiers[tier].pages)
            buffer_printf(line, "%s %s %.0f%%", tier == TIER_DEVICE ? "; hits:" : ",", tier_name(tier),
                          100 * per(now->tiers[tier].hit_tokens - then->tiers[tier].hit_tokens, queries));
}

static void judge_drafts(StatsLog *stats_log, const DraftStats *stats) {
    if (stats->entries < FEWEST_TO_JUDGE) return;
    bool loses = stats->seconds > stats->plain_seconds;
    if (loses && !stats_log->warned)
        log_warning(
            "Drafts cost more than they gain: with %.1f sequences, decoding takes an estimated %.2f times "
            "as long as without; leave out num_speculative_tokens, and the depth follows what pays",
            per(stats->entries, stats->steps), stats->seconds / stats->plain_seconds);
    stats_log->warned = loses;
}

void stats_log_write(StatsLog *stats_log, const ServerOptions *server, double now) {
    EngineStats stats = engine_stats(server->engine), then = stats_log->stats;
    double seconds = now - stats_log->at;
    stats_log->stats = stats;
    stats_log->at = now;
    if (stats.steps == then.steps) return;

    Buffer line = {0};
    buffer_printf(&line, "%.1f prompt and %.1f output tokens/s; %d running, %d waiting",
                  (double)(stats.prompt_tokens - then.prompt_tokens) / seconds,
                  (double)(stats.output_tokens - then.output_tokens) / seconds, stats.running, stats.waiting);
    describe_tiers(&line, &stats, &then);
    uint64_t lookups = stats.experts.lookups - then.experts.lookups;
    if (lookups)
        buffer_printf(&line, "; %.1f%% of offloaded experts hit",
                      100 * (1 - per(stats.experts.misses - then.experts.misses, lookups)));
    DraftStats drafts = drafts_since(stats.drafts, &then.drafts);
    if (drafts.entries) describe_drafts(&line, &drafts);
    log_info("Load: %s", line.data);
    buffer_free(&line);
    if (!server->varies_depth) judge_drafts(stats_log, &drafts);
}
