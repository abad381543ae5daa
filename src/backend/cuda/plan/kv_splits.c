#include "backend/cuda/plan/kv_splits.h"

/* What a block's prologue and epilogue cost, and what the merge does, in stages of the main loop. */
enum { BLOCK_STAGES = 4, MERGE_STAGES = 2 };

static int compare_longest_first(const void *left, const void *right) {
    const TileLength *a = left;
    const TileLength *b = right;
    return a->stages != b->stages ? b->stages - a->stages : b->tile - a->tile;
}

/* The tiles that may be split are those before `long_end`, and those from `short_start` on. */
typedef struct {
    TileLength *tiles;
    int count, long_end, short_start;
} Candidates;

/* Gives each candidate the splits that leave none more than `stages`, and returns their sum. */
static int split_into(const Candidates *candidates, int stages) {
    int sum = 0;
    for (int i = 0; i < candidates->count; i++) {
        if (i == candidates->long_end) i = candidates->short_start;
        if (i == candidates->count) break;
        TileLength *tile = &candidates->tiles[i];
        tile->splits = MIN(MAX_KV_SPLITS, CEIL_DIV(tile->stages, stages));
        sum += tile->splits;
    }
    return sum;
}

static int fewest_stages(const Candidates *candidates, int longest, int room) {
    int low = CEIL_DIV(longest, MAX_KV_SPLITS);
    int high = longest;
    while (low < high) {
        int middle = (low + high) / 2;
        if (split_into(candidates, middle) <= room)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* Tiles stay whole as long as they fill whole waves. That leaves those longer than an SM's share of all the
 * work, and the shortest, which would make a partial wave. */
static Candidates find_candidates(TileLength *tiles, int count, int wave) {
    Candidates candidates = {.tiles = tiles, .count = count};
    int64_t total = 0;
    for (int i = 0; i < count; i++) total += tiles[i].stages;
    while (candidates.long_end < count && (int64_t)tiles[candidates.long_end].stages * wave > total)
        candidates.long_end++;
    candidates.short_start = count - (count - candidates.long_end) % wave;
    return candidates;
}

void choose_kv_splits(TileLength *tiles, int count, int wave, int max_waves, int max_work) {
    qsort(tiles, count, sizeof *tiles, compare_longest_first);
    for (int i = 0; i < count; i++) tiles[i].splits = 1;
    Candidates candidates = find_candidates(tiles, count, wave);
    int whole = candidates.short_start - candidates.long_end;
    if (whole == count) return;

    /* Try each number of waves, with splits as short as it has room for. */
    int longest = tiles[candidates.long_end ? 0 : candidates.short_start].stages;
    int first_waves = CEIL_DIV(count - whole, wave);
    int best_stages = longest;
    int least_cost = first_waves * (longest + BLOCK_STAGES);
    for (int waves = first_waves; waves <= MIN(max_waves, (max_work - whole) / wave); waves++) {
        int stages = fewest_stages(&candidates, longest, waves * wave);
        int cost = waves * (stages + BLOCK_STAGES) + MERGE_STAGES;
        if (cost >= least_cost) continue;
        least_cost = cost;
        best_stages = stages;
    }
    split_into(&candidates, best_stages);
}

/* Whole tiles come first, so that the short splits fill the gaps at the end. Splits of one number start
 * together, since those of one sequence read the same records. */
int list_kv_splits(const TileLength *tiles, int count, TileSplit *work) {
    int listed = 0;
    for (int i = 0; i < count; i++)
        if (tiles[i].splits == 1) work[listed++] = (TileSplit){.tile = tiles[i].tile, .splits = 1};

    /* Each round copies the splits of the round before that have a successor. */
    int round = listed;
    listed += list_kv_merges(tiles, count, work + listed);
    for (int i = round; i < listed; i++) {
        if (work[i].split + 1 == work[i].splits) continue;
        work[listed] = work[i];
        work[listed++].split++;
    }
    return listed;
}

int list_kv_merges(const TileLength *tiles, int count, TileSplit *merges) {
    int listed = 0;
    int partial = 0;
    for (const TileLength *tile = tiles; tile < tiles + count; tile++) {
        if (tile->splits == 1) continue;
        merges[listed++] = (TileSplit){.tile = tile->tile, .splits = tile->splits, .partial = partial};
        partial += tile->splits;
    }
    return listed;
}
