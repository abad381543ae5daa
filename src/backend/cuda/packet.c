#include "backend/cuda/packet.h"

#include <string.h>

typedef struct {
    uint8_t *host;
    const uint8_t *device;
    size_t bytes;
} Writer;

static const void *next_place(const Writer *writer) { return writer->device + writer->bytes; }

static void append(Writer *writer, const void *data, size_t bytes) {
    if (bytes) memcpy(writer->host + writer->bytes, data, bytes);
    writer->bytes += bytes;
}

static Entry entry_or_padding(const Plan *plan, const Step *step, int index) {
    return index < step->entry_count
               ? step->entries[index]
               : (Entry){.slot = plan->limits.max_slots, .rows = 1, .scored = 1, .top = -1, .mask = -1};
}

size_t packet_max_bytes(const AttentionShape *shape, const Plan *plan) {
    size_t tiles_a_row = CEIL_DIV(shape->heads / shape->kv_heads, attention_tile_queries(shape, false));
    return plan->limits.max_rows *
               (sizeof(Row) + tiles_a_row * sizeof(QueryTile) + sizeof(Draw) + sizeof(int32_t)) +
           plan->limits.max_slots * sizeof(Admission) + plan_max_page_updates(plan) * sizeof(PageUpdate) +
           plan_max_words(plan) * sizeof(int32_t) + _Alignof(Admission);
}

static int write_tiles(Writer *writer, const AttentionShape *shape, const Plan *plan, const Step *step,
                       int entries, bool prefill) {
    int size = attention_tile_queries(shape, prefill), count = 0;
    for (int i = 0, row = 0; i < entries; i++) {
        Entry entry = entry_or_padding(plan, step, i);
        bool tiled = (entry.rows > 1) == prefill && entry.rows <= shape->most_tiled_rows;
        int queries = tiled ? entry.rows * (shape->heads / shape->kv_heads) : 0;
        for (int first = 0; first < queries; first += size, count++)
            append(writer, &(QueryTile){entry.slot, row, entry.position, first, MIN(size, queries - first)},
                   sizeof(QueryTile));
        row += entry.rows;
    }
    return count;
}

static void write_draws(Writer *writer, const Plan *plan, const Step *step, int entries, Packet *packet) {
    packet->rows.draws = next_place(writer);
    for (int e = 0; e < entries; e++) {
        Entry entry = entry_or_padding(plan, step, e);
        for (int i = entry.rows - entry.scored; i < entry.rows; i++) {
            Draw draw = {entry.slot, entry.position + i + 1, entry.samples && i == entry.rows - 1, entry.top,
                         entry.mask};
            append(writer, &draw, sizeof draw);
        }
        packet->rows.draw_count += entry.scored;
        if (e < step->entry_count) packet->score_count = packet->rows.draw_count;
        packet->wants_top |= entry.scored && entry.top > 0;
    }
    packet->rows.draw_rows = next_place(writer);
    for (int e = 0, end = 0; e < entries; e++) {
        Entry entry = entry_or_padding(plan, step, e);
        end += entry.rows;
        for (int32_t row = end - entry.scored; row < end; row++) append(writer, &row, sizeof row);
    }
}

Packet packet_write(const AttentionShape *shape, const Plan *plan, const Step *step, int padding,
                    uint8_t *host, const uint8_t *device) {
    Writer writer = {host, device, 0};
    Packet packet = {.rows = {.step = step, .rows = next_place(&writer)}};
    int entries = step->entry_count + padding;
    for (int i = 0; i < entries; i++) {
        Entry entry = entry_or_padding(plan, step, i);
        for (int j = 0; j < entry.rows; j++)
            append(&writer, &(Row){entry.slot, entry.position + j}, sizeof(Row));
        packet.rows.row_count += entry.rows;
        if (entry.rows <= shape->most_tiled_rows) packet.rows.tiled_rows = packet.rows.row_count;
    }
    CHECK(packet.rows.row_count <= plan->limits.max_rows);
    packet.rows.decode_tiles = next_place(&writer);
    packet.rows.decode_tile_count = write_tiles(&writer, shape, plan, step, entries, false);
    packet.rows.prefill_tiles = next_place(&writer);
    packet.rows.prefill_tile_count = write_tiles(&writer, shape, plan, step, entries, true);
    write_draws(&writer, plan, step, entries, &packet);

    writer.bytes = ROUND_UP(writer.bytes, _Alignof(Admission));
    packet.admissions = next_place(&writer);
    append(&writer, step->admissions, step->admission_count * sizeof(Admission));
    packet.pages = next_place(&writer);
    append(&writer, step->pages, step->page_count * sizeof(PageUpdate));
    packet.words = next_place(&writer);
    append(&writer, step->words, step->word_count * sizeof(int32_t));
    packet.bytes = writer.bytes;
    return packet;
}
