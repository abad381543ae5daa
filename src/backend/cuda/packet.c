#include "backend/cuda/packet.h"

#include <string.h>

typedef struct {
    const AttentionShape *shape;
    const Limits *limits;
    const Step *step;
    int entries, verifying; /* with the padding */
    int context;
    uint8_t *host, *device;
    size_t bytes;
} Writer;

static void *next_place(const Writer *writer) { return writer->device + writer->bytes; }

static void append(Writer *writer, const void *data, size_t bytes) {
    if (bytes) memcpy(writer->host + writer->bytes, data, bytes);
    writer->bytes += bytes;
}

/* A verifying entry's position counts from the slot's length, which the GPU adds. */
static Entry entry_at(const Writer *writer, int index) {
    int rows = writer->limits->drafts + 1;
    Entry entry = {writer->limits->max_slots, 0, rows, rows, .top = -1, .mask = -1};
    if (index < writer->step->entry_count) entry = writer->step->entries[index];
    if (index < writer->verifying) entry.position = -1;
    return entry;
}

size_t packet_max_bytes(const AttentionShape *shape, const Plan *plan) {
    size_t tiles_a_row =
        CEIL_DIV(shape->heads / shape->kv_heads, attention_tile_queries(shape, TILES_DECODE));
    size_t row_bytes = sizeof(Row) + tiles_a_row * sizeof(QueryTile);
    return plan->limits.max_rows * (row_bytes + sizeof(Draw) + sizeof(int32_t)) +
           plan->limits.max_slots * (row_bytes + sizeof(Drafter) + sizeof(Admission)) +
           plan_max_page_updates(plan) * sizeof(PageUpdate) + plan_max_words(plan) * sizeof(int32_t) +
           _Alignof(Admission);
}

static void write_rows(Writer *writer, Rows *rows) {
    rows->rows = next_place(writer);
    for (int i = 0; i < writer->entries; i++) {
        Entry entry = entry_at(writer, i);
        for (int j = 0; j < entry.rows; j++)
            append(writer, &(Row){entry.slot, entry.position + j}, sizeof(Row));
        rows->row_count += entry.rows;
        if (entry.rows <= writer->shape->most_tiled_rows) rows->tiled_rows = rows->row_count;
    }
    CHECK(rows->row_count <= writer->limits->max_rows);
}

/* Drafts share a larger tile where reading the cache again would cost more than the larger tile's latency. */
static TileKind tile_kind(const Writer *writer, int rows, bool verifying) {
    const AttentionShape *shape = writer->shape;
    bool brief = writer->context && writer->context * writer->entries <= 8192;
    bool fits = rows * (shape->heads / shape->kv_heads) <= attention_tile_queries(shape, TILES_DECODE);
    if (shape->one_kind || (verifying && !fits && !brief)) return TILES_VERIFY;
    return verifying || rows == 1 ? TILES_DECODE : TILES_PREFILL;
}

/* The order of a step's entries keeps each kind of tile together. */
static void write_entry_tiles(Writer *writer, Rows *rows, Entry entry, int row, bool verifying) {
    const AttentionShape *shape = writer->shape;
    TileKind kind = tile_kind(writer, entry.rows, verifying);
    TileList *list = &rows->lists[kind];
    int size = attention_tile_queries(shape, kind), queries = entry.rows * (shape->heads / shape->kv_heads);
    if (!list->count) list->tiles = next_place(writer);
    for (int first = 0; first < queries; first += size, list->count++, rows->tile_count++)
        append(writer, &(QueryTile){entry.slot, row, entry.position, first, MIN(size, queries - first)},
               sizeof(QueryTile));
    list->overlap |= queries > size;
}

static void write_tiles(Writer *writer, Rows *rows) {
    rows->tiles = next_place(writer);
    for (int i = 0, row = 0; i < writer->entries; i++) {
        Entry entry = entry_at(writer, i);
        if (entry.rows <= writer->shape->most_tiled_rows)
            write_entry_tiles(writer, rows, entry, row, i < writer->verifying);
        row += entry.rows;
        if (i < writer->verifying)
            rows->verifying.tile_count = rows->tile_count, rows->verifying.row_count = row;
    }
}

static void write_draws(Writer *writer, Packet *packet) {
    packet->rows.draws = next_place(writer);
    for (int e = 0; e < writer->entries; e++) {
        Entry entry = entry_at(writer, e);
        for (int i = entry.rows - entry.scored; i < entry.rows; i++) {
            int drafted = e < writer->verifying ? i : 0;
            Draw draw = {entry.slot,
                         entry.position + i + 1,
                         entry.samples && (e < writer->verifying || i == entry.rows - 1),
                         entry.top,
                         entry.mask < 0 ? -1 : entry.mask + drafted,
                         drafted};
            append(writer, &draw, sizeof draw);
        }
        packet->rows.draw_count += entry.scored;
        if (e < writer->step->entry_count) packet->score_count = packet->rows.draw_count;
        packet->wants_top |= entry.scored && entry.top > 0;
    }
    packet->rows.draw_rows = next_place(writer);
    for (int e = 0, end = 0; e < writer->entries; e++) {
        Entry entry = entry_at(writer, e);
        end += entry.rows;
        for (int32_t row = end - entry.scored; row < end; row++) append(writer, &row, sizeof row);
    }
}

static void write_further_rows(Writer *writer, Rows *further) {
    const Drafter *drafters = (const Drafter *)(writer->host + writer->bytes);
    further->drafters = next_place(writer);
    for (int e = 0, row_end = 0, draw_end = 0; e < writer->entries; e++) {
        Entry entry = entry_at(writer, e);
        int draws = e < writer->verifying ? entry.rows : 1;
        bool padding = e >= writer->step->entry_count;
        row_end += entry.rows, draw_end += entry.scored;
        if (!entry.samples && !padding) continue;
        append(writer, &(Drafter){entry.slot, e, row_end - draws, draw_end - draws, draws, padding},
               sizeof(Drafter));
        further->tiled_rows = ++further->row_count;
    }
    further->rows = next_place(writer);
    for (int i = 0; i < further->row_count; i++)
        append(writer, &(Row){.slot = drafters[i].slot}, sizeof(Row));
    further->tiles = next_place(writer);
    for (int i = 0; i < further->row_count; i++)
        write_entry_tiles(writer, further, (Entry){.slot = drafters[i].slot, .rows = 1}, i, false);
}

Packet packet_write(const AttentionShape *shape, const Plan *plan, const Step *step, StepSize size,
                    uint8_t *host, uint8_t *device) {
    int verifying = plan->limits.drafts ? step->verifying_count + size.entries - step->entry_count : 0;
    Writer writer = {shape, &plan->limits, step, size.entries, verifying, size.context, host, device, 0};
    Packet packet = {
        .rows = {.entries = step->entries, .entry_count = step->entry_count, .context = size.context},
        .further.context = size.context};
    Rows *rows = &packet.rows;
    write_rows(&writer, rows);
    write_tiles(&writer, rows);
    write_draws(&writer, &packet);
    if (verifying)
        rows->verifying.rows = rows->rows, rows->verifying.tiles = rows->tiles,
        rows->verifying.draws = rows->draws;
    if (plan->limits.drafts) write_further_rows(&writer, &packet.further);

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
