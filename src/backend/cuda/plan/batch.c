#include "backend/cuda/plan/batch.h"

#include <string.h>

#include "backend/fp8_inputs.h"

/* Up to so many positions in all, reading the cache twice costs drafts less than a larger tile's latency. */
enum { BRIEF_CONTEXTS = 8192 };

typedef struct {
    const BatchLayout *layout;
    const Step *step;
    StepClass class;
    int verifying; /* entries, with the padding */
    uint8_t *host;
    size_t bytes;
} Writer;

static void *next_address(const Writer *writer) {
    return (void *)((uintptr_t)writer->layout->device + writer->bytes);
}

/* Returns where the bytes will lie on the GPU. */
static void *append(Writer *writer, const void *data, size_t bytes) {
    void *address = next_address(writer);
    if (bytes) memcpy(writer->host + writer->bytes, data, bytes);
    writer->bytes += bytes;
    return address;
}

/* A verifying entry's position counts from the slot's length, which the GPU adds. */
static Entry entry_at(const Writer *writer, int index) {
    int rows = writer->class.depth + 1;
    Entry entry = {
        .slot = writer->layout->plan->limits.max_slots, .rows = rows, .scored = rows, .top = -1, .mask = -1};
    if (index < writer->step->entry_count) entry = writer->step->entries[index];
    if (index < writer->verifying) entry.position = -1;
    return entry;
}

static int queries_per_row(const BatchLayout *layout) {
    return layout->attention->shape.heads / layout->attention->shape.kv_heads;
}

static int tile_queries(const BatchLayout *layout, TileKind kind) {
    return PAGED_TILES[layout->attention->tiles[kind].id].queries;
}

static size_t max_tiles_per_row(const BatchLayout *layout) {
    return CEIL_DIV(queries_per_row(layout), tile_queries(layout, TILES_DECODE));
}

size_t batch_max_tiles(const BatchLayout *layout) {
    return layout->plan->limits.max_rows * max_tiles_per_row(layout);
}

size_t batch_max_bytes(const BatchLayout *layout) {
    const Plan *plan = layout->plan;
    size_t group_bytes = layout->program->cache_groups * sizeof(TileSplit);
    size_t row_bytes = sizeof(BatchRow) + max_tiles_per_row(layout) * (sizeof(QueryTile) + 2 * group_bytes);
    size_t split_bytes = 0; /* of each list, in a step and for its further drafts */
    for (TileKind kind = 0; kind < TILE_KINDS; kind++)
        split_bytes += 2 * group_bytes * (MAX_SPLIT_WAVES + 2) * layout->attention->tiles[kind].wave;
    if (layout->half_entries) { /* their lists are no longer than the step's own */
        split_bytes *= 2;
        row_bytes *= 2;
    }
    size_t chunks = plan->limits.max_rows / DELTA_CHUNK + 2 * (size_t)plan->limits.max_slots;
    return split_bytes + chunks * sizeof(DeltaChunk) +
           plan->limits.max_rows * (row_bytes + sizeof(SampleRow) + sizeof(int32_t)) +
           plan->limits.max_slots *
               (row_bytes + sizeof(Drafter) + sizeof(Admission) + sizeof(DeltaRun) + sizeof(StateCopy)) +
           plan_max_page_updates(plan) * sizeof(PageUpdate) + plan_max_words(plan) * sizeof(int32_t) +
           _Alignof(Admission);
}

static bool is_paged(const Writer *writer, Entry entry) {
    return !is_long_chunk(writer->layout->attention, &entry);
}

static void write_rows(Writer *writer, BatchRows *rows) {
    rows->rows = next_address(writer);
    for (int i = 0; i < writer->class.entries; i++) {
        Entry entry = entry_at(writer, i);
        for (int j = 0; j < entry.rows; j++)
            append(writer, &(BatchRow){.slot = entry.slot, .position = entry.position + j}, sizeof(BatchRow));
        rows->row_count += entry.rows;
        if (is_paged(writer, entry)) rows->paged_rows = rows->row_count;
    }
    CHECK(rows->row_count <= writer->layout->plan->limits.max_rows);
}

static void write_runs(Writer *writer, GpuBatch *batch) {
    batch->runs = next_address(writer);
    for (int i = 0, row = 0; i < writer->class.entries; i++) {
        Entry entry = entry_at(writer, i);
        bool verifying = i < writer->verifying;
        DeltaRun run = {.slot = i < writer->step->entry_count ? entry.slot : -1,
                        .row = row,
                        .rows = entry.rows,
                        .defers = verifying && entry.rows > 1};
        append(writer, &run, sizeof run);
        row += entry.rows;
        batch->deferring_runs += run.defers;
        bool chunked = !verifying && entry.rows > 1 && !writer->layout->gpu->invariant;
        if (batch->chunk_runs || chunked) batch->chunk_runs++;
    }
}

static TileKind tile_kind(const Writer *writer, int rows, bool verifying) {
    const BatchLayout *layout = writer->layout;
    if (layout->gpu->invariant) return TILES_VERIFY;
    if (!verifying) return rows == 1 ? TILES_DECODE : TILES_PREFILL;
    bool brief = writer->class.context && writer->class.context * writer->class.entries <= BRIEF_CONTEXTS;
    bool fits = rows * queries_per_row(layout) <= tile_queries(layout, TILES_DECODE);
    return fits || brief ? TILES_DECODE : tile_kind_of_depth(writer->class.depth);
}

/* The order of a step's entries keeps each kind of tile together. */
static void write_entry_tiles(Writer *writer, BatchRows *rows, Entry entry, int row, TileKind kind) {
    TileList *list = &rows->lists[kind];
    int queries = entry.rows * queries_per_row(writer->layout);
    int size = tile_queries(writer->layout, kind);
    /* Tiles of one size end together, since kernels skip the mma tiles that hold no query. */
    size = MIN(size, ROUND_UP(CEIL_DIV(queries, CEIL_DIV(queries, size)), 16));
    if (!list->count) list->tiles = next_address(writer);
    for (int first = 0; first < queries; first += size) {
        QueryTile tile = {.slot = entry.slot,
                          .row = row,
                          .position = entry.position,
                          .first = first,
                          .count = MIN(size, queries - first)};
        append(writer, &tile, sizeof tile);
        list->count++;
        rows->tile_count++;
    }
    list->overlap |= queries > size;
}

/* The same memory on the host. */
static void *on_host(const Writer *writer, const void *address) {
    return writer->host + ((uintptr_t)address - (uintptr_t)writer->layout->device);
}

/* About the stages that a tile of the entry reads. Where only the GPU knows the position, the entry has an
 * upper bound. */
static int tile_stages(const Writer *writer, const QueryTile *tile, const Entry *entry, TileKind kind,
                       int group) {
    const BatchLayout *layout = writer->layout;
    int window = layout->program->windows[group];
    int rows =
        kind == TILES_PREFILL ? CEIL_DIV(tile->first + tile->count, queries_per_row(layout)) : entry->rows;
    int positions = entry->position + rows;
    if (window) positions = MIN(positions, window + tile->count / queries_per_row(layout));
    CHECK(!writer->class.context || positions <= writer->class.context);
    int records = CEIL_DIV(positions, share_ranks(layout->attention->shape.share));
    return CEIL_DIV(records, PAGED_TILES[layout->attention->tiles[kind].id].positions);
}

/* Takes room for `count` records, and clears those that the caller has not already written. */
static const TileSplit *keep_splits(Writer *writer, int written, int count) {
    const TileSplit *address = next_address(writer);
    memset((TileSplit *)on_host(writer, address) + written, 0, (count - written) * sizeof(TileSplit));
    writer->bytes += count * sizeof(TileSplit);
    return address;
}

/* For the tiles whose lengths are in layout->lengths. */
static SplitLists write_split_lists(Writer *writer, int count, TileKind kind) {
    TileLength *lengths = writer->layout->lengths;
    int wave = writer->layout->attention->tiles[kind].wave;
    bool padded = kind != TILES_PREFILL;
    /* Few tiles fill one wave well enough, and blocks without work would only delay the next kernel. */
    int max_work = ROUND_UP(count, wave) + (count <= wave / 4 ? 0 : wave);
    int max_waves = max_split_waves(&writer->layout->attention->shape);
    choose_kv_splits(lengths, count, wave, max_waves, padded ? max_work : INT32_MAX);

    SplitLists lists = {0};
    writer->bytes = ROUND_UP(writer->bytes, _Alignof(TileSplit));
    int work = list_kv_splits(lengths, count, on_host(writer, next_address(writer)));
    lists.work_count = padded ? max_work : work;
    lists.work = keep_splits(writer, work, lists.work_count);
    int merges = list_kv_merges(lengths, count, on_host(writer, next_address(writer)));
    lists.merge_count = padded ? count : merges;
    lists.merges = keep_splits(writer, merges, lists.merge_count);
    lists.usual_splits = padded ? wave / count : 1 + (work - count) / MAX(merges, 1);
    return lists;
}

/* One sequence that decodes needs no lists, and is spared the trip to memory for them. */
static void write_splits(Writer *writer, TileList *list, TileKind kind) {
    const BatchLayout *layout = writer->layout;
    const Step *step = writer->step;
    if (!list->count || layout->gpu->invariant || (writer->class.entries == 1 && kind != TILES_PREFILL))
        return;
    const QueryTile *tiles = on_host(writer, list->tiles);
    for (int group = 0; group < layout->program->cache_groups; group++) {
        /* Tiles come in the order of the entries, and those of the padding last. */
        for (int i = 0, e = 0; i < list->count; i++) {
            while (e < step->entry_count && step->entries[e].slot != tiles[i].slot) e++;
            int stages =
                e < step->entry_count ? tile_stages(writer, &tiles[i], &step->entries[e], kind, group) : 1;
            layout->lengths[i] = (TileLength){.tile = i, .stages = stages};
        }
        list->splits[group] = write_split_lists(writer, list->count, kind);
    }
}

static void write_all_splits(Writer *writer, BatchRows *rows) {
    for (TileKind kind = 0; kind < TILE_KINDS; kind++) write_splits(writer, &rows->lists[kind], kind);
}

static void write_tiles(Writer *writer, GpuBatch *batch) {
    batch->step.tiles = next_address(writer);
    for (int i = 0, row = 0; i < writer->class.entries; i++) {
        Entry entry = entry_at(writer, i);
        bool verifying = i < writer->verifying;
        if (is_paged(writer, entry))
            write_entry_tiles(writer, &batch->step, entry, row, tile_kind(writer, entry.rows, verifying));
        row += entry.rows;
        if (!verifying) continue;
        batch->verifying_tiles = batch->step.tile_count;
        batch->verifying_rows = row;
    }
}

/* The rows from `first` up to `end`. The tiles of rows that decode are the step's own. */
static BatchRows write_half(Writer *writer, const BatchRows *whole, int first, int end, Entry *entries) {
    const Step *step = writer->step;
    BatchRows half = {.entries = entries, .rows = whole->rows + first, .row_count = end - first};
    if (!first) memcpy(half.lists, whole->lists, TILES_PREFILL * sizeof(TileList));
    for (int i = 0, row = 0; i < step->entry_count; row += step->entries[i++].rows) {
        Entry entry = step->entries[i];
        bool chunk = i >= writer->verifying && entry.rows > 1;
        int from = MAX(row, first), to = MIN(row + entry.rows, end);
        if (from >= to) continue;
        entry.position += from - row;
        entry.rows = to - from;
        entries[half.entry_count++] = entry;
        if (!is_paged(writer, entry)) continue;
        half.paged_rows = to - first;
        if (chunk) write_entry_tiles(writer, &half, entry, from - first, TILES_PREFILL);
    }
    writer->step = &(Step){.entries = entries, .entry_count = half.entry_count};
    write_splits(writer, &half.lists[TILES_PREFILL], TILES_PREFILL);
    writer->step = step;
    return half;
}

/* Only if the second half has nothing but chunks of prompts. */
static void write_halves(Writer *writer, GpuBatch *batch) {
    Entry *entries = writer->layout->half_entries;
    int rows = batch->step.row_count, cut = first_half_rows(rows);
    if (!entries || rows < writer->layout->gpu->halving_rows ||
        writer->class.entries > writer->step->entry_count)
        return;
    for (int i = 0, end = 0; i < writer->step->entry_count; i++) {
        end += writer->step->entries[i].rows;
        if (end > cut && (i < writer->verifying || writer->step->entries[i].rows == 1)) return;
    }
    batch->halves[0] = write_half(writer, &batch->step, 0, cut, entries);
    batch->halves[1] = write_half(writer, &batch->step, cut, rows, entries + batch->halves[0].entry_count);
}

static void write_sample_rows(Writer *writer, GpuBatch *batch) {
    batch->sample_rows = next_address(writer);
    for (int e = 0; e < writer->class.entries; e++) {
        Entry entry = entry_at(writer, e);
        bool verifying = e < writer->verifying;
        for (int i = entry.rows - entry.scored; i < entry.rows; i++) {
            int drafted = verifying ? i : 0;
            SampleRow row = {.slot = entry.slot,
                             .position = entry.position + i + 1,
                             .samples = entry.samples && (verifying || i == entry.rows - 1),
                             .top = entry.top,
                             .mask = entry.mask < 0 ? -1 : entry.mask + drafted,
                             .drafted = drafted};
            append(writer, &row, sizeof row);
        }
        batch->sample_count += entry.scored;
        if (e < writer->step->entry_count) batch->score_count = batch->sample_count;
        batch->wants_top |= entry.scored && entry.top > 0;
    }
    batch->sampled = next_address(writer);
    for (int e = 0, end = 0; e < writer->class.entries; e++) {
        Entry entry = entry_at(writer, e);
        end += entry.rows;
        for (int32_t row = end - entry.scored; row < end; row++) append(writer, &row, sizeof row);
    }
}

static void write_further_rows(Writer *writer, GpuBatch *batch) {
    BatchRows *further = &batch->further;
    const Drafter *drafters = (const Drafter *)(writer->host + writer->bytes);
    batch->drafters = next_address(writer);
    for (int e = 0, row_end = 0, sample_end = 0; e < writer->class.entries; e++) {
        Entry entry = entry_at(writer, e);
        int samples = e < writer->verifying ? entry.rows : 1;
        bool padding = e >= writer->step->entry_count;
        row_end += entry.rows;
        sample_end += entry.scored;
        if (!entry.samples && !padding) continue;
        batch->chunk_samples |= e >= writer->verifying && entry.rows > 1;
        Drafter drafter = {.slot = entry.slot,
                           .entry = e,
                           .row = row_end - samples,
                           .sample = sample_end - samples,
                           .samples = samples,
                           .padding = padding,
                           .verifies = e < writer->verifying && !padding,
                           .mtp_drafts = entry.mtp_drafts};
        append(writer, &drafter, sizeof drafter);
        further->row_count++;
    }
    further->paged_rows = further->row_count;
    further->rows = next_address(writer);
    for (int i = 0; i < further->row_count; i++)
        append(writer, &(BatchRow){.slot = drafters[i].slot}, sizeof(BatchRow));
    further->tiles = next_address(writer);
    for (int i = 0; i < further->row_count; i++)
        write_entry_tiles(writer, further, (Entry){.slot = drafters[i].slot, .rows = 1}, i,
                          tile_kind(writer, 1, false));
}

/* After the words, which hold the snapshots' pages. */
static void write_state_copies(Writer *writer, GpuBatch *batch) {
    const Step *step = writer->step;
    batch->restores = next_address(writer);
    for (const StateCopy *copy = step->state_copies; copy < step->state_copies + step->state_copy_count;
         copy++) {
        if (copy->position == RESTORE) {
            append(writer, copy, sizeof *copy);
            batch->restore_count++;
            continue;
        }
        DeltaRun *runs = on_host(writer, batch->runs);
        for (DeltaRun *run = runs; run < runs + step->entry_count; run++) {
            if (run->slot != copy->slot) continue;
            run->snapshot_position = copy->position;
            run->snapshot_pages = batch->words + copy->pages_at;
        }
    }
}

/* After the runs know their snapshots. */
static void write_chunks(Writer *writer, GpuBatch *batch) {
    int first_run = writer->class.entries - batch->chunk_runs;
    batch->chunks = next_address(writer);
    for (int i = 0; i < batch->chunk_runs; i++) {
        const DeltaRun *run = on_host(writer, batch->runs + first_run + i);
        int snapshot_rows = run->snapshot_position - writer->step->entries[first_run + i].position;
        for (int first = 0, end; first < run->rows; first = end, batch->chunk_count++) {
            end = delta_tile_end(first, DELTA_CHUNK, run->rows, snapshot_rows);
            append(writer, &(DeltaChunk){.run = i, .first = first, .rows = end - first}, sizeof(DeltaChunk));
        }
    }
}

StepClass step_class_of(const Step *step) {
    StepClass class = {.entries = step->entry_count,
                       .head_cut = step->head_cut,
                       .long_prompt = step_suits_fp8_inputs(step),
                       .depth = step->verifying_count ? step->entries[0].rows - 1 : 0};
    for (const Entry *entry = step->entries; entry < step->entries + step->entry_count; entry++)
        if (entry->samples) class.mtp_drafts = MAX(class.mtp_drafts, entry->mtp_drafts);
    return class;
}

GpuBatch batch_write(const BatchLayout *layout, const Step *step, StepClass class, uint8_t *host) {
    Writer writer = {.layout = layout, .step = step, .class = class, .host = host};
    bool drafts = layout->plan->limits.drafts > 0;
    if (drafts) writer.verifying = step->verifying_count + class.entries - step->entry_count;
    GpuBatch batch = {.class = class,
                      .step = {.entries = step->entries, .entry_count = step->entry_count},
                      .admission_count = step->admission_count,
                      .page_update_count = step->page_count};
    write_rows(&writer, &batch.step);
    if (layout->plan->snapshot_pages) write_runs(&writer, &batch);
    write_tiles(&writer, &batch);
    write_sample_rows(&writer, &batch);
    if (drafts) write_further_rows(&writer, &batch);
    write_all_splits(&writer, &batch.step);
    write_all_splits(&writer, &batch.further);
    write_halves(&writer, &batch);

    writer.bytes = ROUND_UP(writer.bytes, _Alignof(Admission));
    batch.admissions = append(&writer, step->admissions, step->admission_count * sizeof(Admission));
    batch.page_updates = append(&writer, step->pages, step->page_count * sizeof(PageUpdate));
    batch.words = append(&writer, step->words, step->word_count * sizeof(int32_t));
    if (step->state_copy_count) write_state_copies(&writer, &batch);
    write_chunks(&writer, &batch);
    batch.bytes = writer.bytes;
    return batch;
}
