#include "server/page/stats.h"

#include "base/clock.h"

static void write_model(const ServerOptions *server, JsonWriter *json) {
    const Deployment *deployment = &server->deployment;
    json_begin_object(json, "model");
    json_write_string(json, "name", server->names[0]);
    json_write_string(json, "family", deployment->family);
    json_write_string(json, "formats", deployment->formats);
    json_write_string(json, "device", deployment->device);
    json_write_int(json, "ranks", deployment->ranks);
    json_write_int(json, "max_len", server->max_len);
    json_write_bool(json, "thinks", server->thinking != NULL);
    json_end_object(json);
}

static void write_memory(const ServerOptions *server, const EngineStats *stats, JsonWriter *json) {
    json_begin_object(json, "memory");
    json_write_int(json, "weight_bytes", (int64_t)server->deployment.weight_bytes);
    json_write_int(json, "scratch_bytes", (int64_t)server->deployment.scratch_bytes);
    json_write_int(json, "cache_bytes", (int64_t)stats->page_bytes * server->page_count);
    json_write_int(json, "gpu_bytes", (int64_t)server->deployment.gpu_bytes);
    json_end_object(json);
}

static void write_cache(const ServerOptions *server, const EngineStats *stats, JsonWriter *json) {
    json_begin_object(json, "cache");
    json_write_int(json, "capacity_tokens", server->deployment.cache_tokens);
    json_write_float(json, "in_use", (float)stats->cache_use);
    json_write_int(json, "sought_tokens", (int64_t)stats->prefix_queries);
    json_begin_array(json, "tiers");
    for (Tier tier = TIER_DEVICE; tier < TIER_COUNT; tier++) {
        const TierStats *own = &stats->tiers[tier];
        if (!own->pages) continue;
        json_begin_object(json, NULL);
        json_write_string(json, "name", tier_name(tier));
        json_write_int(json, "bytes", (int64_t)stats->page_bytes * own->pages);
        json_write_int(json, "stored_bytes", (int64_t)stats->page_bytes * own->cached_pages);
        json_write_int(json, "hit_tokens", (int64_t)own->hit_tokens);
        json_end_object(json);
    }
    json_end_array(json);
    json_end_object(json);
}

static void write_drafts(const ServerOptions *server, const DraftStats *stats, JsonWriter *json) {
    json_begin_object(json, "drafts");
    json_write_string(json, "source", server->deployment.drafts_by_mtp ? "mtp" : "ngram");
    json_write_int(json, "entries", (int64_t)stats->entries);
    json_write_int(json, "with_drafts", (int64_t)stats->with_drafts);
    json_write_int(json, "drafted", (int64_t)stats->drafted);
    json_write_int(json, "accepted", (int64_t)stats->accepted);
    json_write_double(json, "seconds", stats->seconds);
    json_write_double(json, "plain_seconds", stats->plain_seconds);
    json_begin_array(json, "accepted_at");
    for (int i = 0; i < server->drafts; i++) json_write_int(json, NULL, (int64_t)stats->accepted_at[i]);
    json_end_array(json);
    json_end_object(json);
}

void stats_write(const ServerOptions *server, const Activity *activity, JsonWriter *json) {
    EngineStats stats = engine_stats(server->engine);
    json_begin_object(json, NULL);
    json_write_string(json, "version", NIBBLE_VERSION);
    json_write_int(json, "running", stats.running);
    json_write_int(json, "waiting", stats.waiting);
    write_model(server, json);
    write_memory(server, &stats, json);
    write_cache(server, &stats, json);
    if (server->drafts) write_drafts(server, &stats.drafts, json);
    activity_write(activity, clock_seconds(), json);
    json_end_object(json);
}
