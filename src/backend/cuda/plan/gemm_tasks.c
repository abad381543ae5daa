#include "backend/cuda/plan/gemm_tasks.h"

#include "backend/cuda/plan/fp8_tasks.h"
#include "backend/cuda/plan/gemm_cost.h"
#include "backend/cuda/plan/gemv_tiling.h"

static RegisterGemv shape_register_gemv(Task *task, Gemm gemm) {
    int strip_warps = CEIL_DIV(gemm.k, REGISTER_GEMV_COLS);
    RegisterGemvGrid grid = {.splits = CEIL_DIV(strip_warps, REGISTER_GEMV_WARPS)};
    grid.team = CEIL_DIV(strip_warps, grid.splits);
    int tokens = grid.splits > 1 ? GEMV_TOKENS : register_gemv_tokens(gemm.m);
    CHECK(!gemm.experts && (grid.splits == 1 || !gemm.norm.weight));
    int strips = MAX(1, TILE_STRIPS / grid.team);
    grid.warps = grid.team * strips;
    grid.row_blocks = CEIL_DIV(gemm.n, strips * STRIP_ROWS);
    grid.blocks = grid.splits * grid.row_blocks * gemm_token_tiles(&gemm, tokens);
    CHECK(grid.splits == 1 || grid.blocks * STRIP_ROWS * GEMV_TOKENS <= SPLIT_K_FLOATS);
    task->launch.grid.x = grid.blocks;
    task->launch.threads = WARP_THREADS * grid.warps;
    task->launch.shared_bytes = grid.warps * register_gemv_warp_bytes(tokens);
    return (RegisterGemv){.gemm = gemm, .grid = grid};
}

RegisterGemv bind_register_gemv(Task *task, GemmOp op) {
    return shape_register_gemv(task, bind_gemm_buffers(task, describe_gemm(&op), &op));
}

/* Adds the GEMV's blocks to the task's launch. k is split further if x would not fit beside the rings. */
static StreamGemv shape_stream_gemv(const Gpu *gpu, Task *task, Gemm gemm, Tiling tiling) {
    StreamGemvGrid grid = {.rows = tiling.rows,
                           .row_blocks = CEIL_DIV(gemm.n, tiling.rows),
                           .col_shift = __builtin_ctz(CEIL_DIV(STREAM_GEMV_ROWS, tiling.rows)),
                           .ring_bytes = tiling.deep_ring ? DEEP_STRIP_RING_BYTES : STRIP_RING_BYTES};
    int rings = STREAM_GEMV_WARPS * grid.ring_bytes;
    int token_tiles = gemm_token_tiles(&gemm, GEMV_TOKENS);
    int tokens = MIN(GEMV_TOKENS, gemm.experts ? gemm.run_rows : gemm.m);
    CHECK(tokens > 0);
    int col_blocks = CEIL_DIV(gemm.k, TILE_COLS);
    int stageable_col_blocks =
        ((MAX_STREAM_GEMV_BYTES - rings) / (tokens * (int)sizeof(Bf16)) - staged_stride(0)) / TILE_COLS;
    int max_splits =
        (int)(SPLIT_K_FLOATS / ((size_t)grid.row_blocks * token_tiles * tiling.rows * GEMV_TOKENS));
    if (tiling.rows > STREAM_GEMV_ROWS) max_splits = 1;
    grid.split_col_blocks =
        MIN(stageable_col_blocks, CEIL_DIV(col_blocks, MAX(1, MIN(tiling.splits, max_splits))));
    grid.splits = CEIL_DIV(col_blocks, grid.split_col_blocks);
    grid.blocks = grid.row_blocks * grid.splits * token_tiles;
    CHECK(grid.splits == 1 || (!gemm.norm.weight && grid.splits <= max_splits));
    CHECK((uint64_t)grid.blocks * grid.row_blocks < 1ULL << 32);
    grid.row_blocks_reciprocal = CEIL_DIV(1ULL << 32, grid.row_blocks);
    grid.splits_reciprocal = CEIL_DIV(1ULL << 32, grid.splits);

    int shared_bytes = rings + tokens * staged_stride(grid.split_col_blocks) * (int)sizeof(Bf16);
    grid.first_wave =
        gpu->sms * gpu_resident_blocks(gpu, shared_bytes + STATIC_SHARED_BYTES, STREAM_BLOCKS_PER_SM);
    task->launch.grid.x += grid.blocks;
    task->launch.threads = STREAM_GEMV_WARPS * WARP_THREADS;
    task->launch.shared_bytes = MAX(task->launch.shared_bytes, shared_bytes);
    return (StreamGemv){.gemm = gemm, .grid = grid};
}

static void add_register_gemv(const Gpu *gpu, Task *task, Gemm gemm) {
    task->register_gemv = shape_register_gemv(task, gemm);
    if (gemm.epilogue == EPILOGUE_ADD && gemm.m > 2 && gemm.m <= GEMV_TOKENS &&
        task->launch.grid.x <= 2 * gpu->sms)
        gpu_limit_occupancy(gpu, &task->launch, 2);
}

static void add_stream_gemv(const Gpu *gpu, Task *task, Gemm gemm, Tiling tiling) {
    task->stream_gemv = shape_stream_gemv(gpu, task, gemm, tiling);
    if (!gpu->pdl || task->launch.grid.x > gpu->sms) return;
    /* If every short kernel takes half of every SM, each inherits the half of the last but one. */
    task->launch.grid.x = gpu->sms;
    gpu_limit_occupancy(gpu, &task->launch, 2);
}

static void add_mma_gemm(const Gpu *gpu, Task *task, Gemm gemm, Tiling tiling) {
    MmaTile tile = MMA_TILES[tiling.tile];
    MmaOccupancy occupancy = mma_occupancy(gpu, &gemm, tiling.tile);
    int row_blocks = CEIL_DIV(gemm.n, tile.rows);
    int col_blocks = CEIL_DIV(gemm.k, TILE_COLS);
    int tiles = row_blocks * gemm_token_tiles(&gemm, tile.tokens);
    int wave = occupancy.blocks_per_sm * gpu->sms;
    int left = tiles % wave;
    /* Splitting tiles that all but fill a wave would give every block a fix-up, for little balance. */
    int splits = 16 * left >= 15 * wave ? 1 : MIN(tiling.splits, col_blocks);
    int stream_k_blocks = MIN(wave, left * splits);
    CHECK(stream_k_blocks * tile.rows * tile.tokens <= SPLIT_K_FLOATS);
    task->mma_gemm = (MmaGemm){.gemm = gemm,
                               .grid = {.row_blocks = row_blocks,
                                        .col_blocks = col_blocks,
                                        .whole_tiles = tiles - left,
                                        .stream_k_units = left * col_blocks,
                                        .stream_k_blocks = MAX(stream_k_blocks, 1),
                                        .stages = occupancy.stages},
                               .tile = tiling.tile};
    task->launch.grid.x = tiles - left + stream_k_blocks;
    task->launch.threads = WARP_THREADS * tile.row_warps * tile.col_warps;
    task->launch.shared_bytes = occupancy.shared_bytes;
    if (task->launch.grid.x <= 2 * gpu->sms) gpu_limit_occupancy(gpu, &task->launch, 2);
}

/* Experts, whose small tiles leave gaps, take all the room on an SM. A large matrix leaves no room for a
 * second block. Nor does one that ends an operation, or has tall tiles after a norm: its blocks would
 * otherwise meet on the SMs that the smaller kernels before it left free. */
static void add_wgmma_gemm(const Gpu *gpu, Task *task, Gemm gemm, Tiling tiling, bool follows_norm) {
    enum { LARGE_MATRIX_BYTES = 40 << 20 };
    WgmmaTile tile = WGMMA_TILES[tiling.tile];
    WgmmaLayout layout = wgmma_layout(tile, gemm.weights.code);
    int wave = gpu->sms * (gemm.experts ? tile.blocks_per_sm : 1) / layout.cluster;
    int tiles = CEIL_DIV(gemm.n, layout.cluster * tile.rows) * gemm_token_tiles(&gemm, tile.tokens);
    int blocks = layout.cluster * MIN(wave, tiles * tiling.splits);
    /* As in add_stream_gemv, idle blocks keep half of every SM for the next kernel but one. */
    if (!gemm.experts && tile.blocks_per_sm > 1) blocks = wave;
    CHECK(blocks * tile.rows * tile.tokens <= SPLIT_K_FLOATS);
    task->wgmma_gemm = (WgmmaGemm){.gemm = gemm, .splits = tiling.splits, .tile = tiling.tile};
    task->launch.grid.x = blocks;
    task->launch.threads = layout.threads;
    task->launch.shared_bytes = layout.shared_bytes;
    task->launch.cluster = layout.cluster;
    bool large = gemm_code_bytes(&gemm) >= LARGE_MATRIX_BYTES;
    bool follows_small = gemm.epilogue == EPILOGUE_ADD || (follows_norm && tile.rows > TILE_ROWS);
    if (!gemm.experts && (large || follows_small)) gpu_limit_occupancy(gpu, &task->launch, 1);
}

static void add_gemm(Planner *planner, Gemm gemm, const GemmOp *op) {
    static const TaskKind KINDS[] = {[GEMV_REGISTER] = TASK_REGISTER_GEMV,
                                     [GEMV_STREAM] = TASK_STREAM_GEMV,
                                     [GEMM_MMA] = TASK_MMA_GEMM,
                                     [GEMM_WGMMA] = TASK_WGMMA_GEMM};
    const Gpu *gpu = planner->gpu;
    bool forced = planner->tiling && tiling_can_take(*planner->tiling, gemm.k, gemm.experts);
    Tiling tiling = forced ? *planner->tiling : choose_tiling(gpu, &gemm, &planner->tilings);
    Task *task = planner_add(planner, KINDS[tiling.kernel], (Launch){0});
    bool follows_norm = task > planner->list->tasks && task[-1].kind == TASK_NORM;
    gemm = bind_gemm_buffers(task, gemm, op);
    switch (tiling.kernel) {
    case GEMV_REGISTER: add_register_gemv(gpu, task, gemm); break;
    case GEMV_STREAM: add_stream_gemv(gpu, task, gemm, tiling); break;
    case GEMM_MMA: add_mma_gemm(gpu, task, gemm, tiling); break;
    case GEMM_WGMMA: add_wgmma_gemm(gpu, task, gemm, tiling, follows_norm); break;
    }
}

/* Gives the op a permuted copy of its input. Heads must lie end to end in x, so that each can count as a row.
 */
static void permute_input(Planner *planner, GemmOp *op) {
    enum { THREADS = 256, BLOCK_COLS = 4 * THREADS };
    Gemm gemm = describe_gemm(op);
    int heads = MAX(gemm.heads, 1);
    int rows = gemm.m * heads;
    CHECK(!gemm.norm.weight &&
          (!gemm.heads || (gemm.x_head_step == gemm.k && gemm.x_stride == gemm.k * heads)));
    View out = planner_buffer(planner, BUFFER_PERMUTED, rows, gemm.k);
    Grid grid = {
        .x = op->experts ? gemm.run_rows : rows, .y = gemm.run_count, .z = CEIL_DIV(gemm.k, BLOCK_COLS)};
    Task *task = planner_add(planner, TASK_PERMUTE_COLUMNS, (Launch){.grid = grid, .threads = THREADS});
    task->matrices[0] = op->matrix;
    size_t inputs = gemm_extent(op->input.rows, gemm.x_stride, gemm.heads, gemm.x_head_step,
                                gemm.k - op->matrix->padding);
    task->permute_columns = (PermuteColumns){
        .x = task_reads(task, op->input.x, inputs),
        .rows = rows,
        .cols = gemm.k,
        .x_stride = gemm.x_stride / heads,
        .runs = op->experts ? bind_expert_runs(task, op->experts) : NULL,
        .x_rows = op->experts && op->gathers ? task_reads(task, op->experts->tokens, rows) : NULL,
        .orders = op->matrix->orders,
        .out = task_writes(task, out, out.elements)};
    op->input = (GemmInput){.x = out, .rows = gemm.m, .stride = gemm.k * heads};
    op->gathers = false;
}

void plan_gemm(Planner *planner, GemmOp op) {
    if (op.matrix->orders) permute_input(planner, &op);
    Gemm gemm = describe_gemm(&op);
    bool fp8 = op.experts ? op.experts->fp8_inputs : gets_fp8_inputs(planner, op.matrix);
    if (fp8) op.input.fp8 = plan_fp8_input(planner, op.input, gemm.k);
    for (unsigned codes = op.matrix->codes; codes; codes &= codes - 1) {
        gemm.weights.code = __builtin_ctz(codes);
        (fp8 ? plan_fp8_gemm : add_gemm)(planner, gemm, &op);
    }
}

void plan_projection(Planner *planner, const Projection *projection, GemmOp op) {
    int width = 0;
    for (int i = 0; i < projection->count; i++) width += projection->parts[i].n;
    if (!op.y_stride) op.y_stride = width;
    for (int i = 0; i < projection->count; i++) {
        op.matrix = &projection->parts[i];
        plan_gemm(planner, op);
        op.y = view_from(op.y, op.matrix->n);
    }
}

void plan_gate_up(Planner *planner, const GpuMlp *mlp, GemmOp op) {
    op.matrix = &mlp->gate;
    op.limit = mlp->limit;
    op.epilogue = mlp->fused ? EPILOGUE_GLU : EPILOGUE_BF16;
    plan_gemm(planner, op);
    if (mlp->fused) return;
    op.matrix = &mlp->up;
    op.epilogue = EPILOGUE_GATED;
    plan_gemm(planner, op);
}

static Task *add_stream_gemv_pair(Planner *planner, const GemmOp ops[2], const Tiling tilings[2]) {
    Task *task = planner_add(planner, TASK_STREAM_GEMV_PAIR, (Launch){0});
    for (int i = 0; i < 2; i++) {
        StreamGemv *part = &task->stream_gemv_pair.parts[i];
        *part = shape_stream_gemv(planner->gpu, task,
                                  bind_gemm_buffers(task, describe_gemm(&ops[i]), &ops[i]), tilings[i]);
        part->grid.first_output = i ? task->stream_gemv_pair.parts[0].grid.row_blocks : 0;
        CHECK(ops[i].input.rows <= GEMV_TOKENS && !ops[i].matrix->orders);
    }
    return task;
}

void plan_gemv_pair(Planner *planner, GemmOp first, GemmOp second) {
    enum { LEAST_SPLIT_COL_BLOCKS = 10 };
    const Gpu *gpu = planner->gpu;
    int blocks = CEIL_DIV(first.matrix->n, STRIP_ROWS) + CEIL_DIV(second.matrix->n, STRIP_ROWS);
    /* Few, long rows fill the GPU only with split-K, which also leaves each block less of x to stage. */
    int col_blocks = CEIL_DIV(first.matrix->k, TILE_COLS);
    int blocks_per_sm = first.input.rows > 2 ? 2 : 1;
    int splits = MAX(1, MIN(blocks_per_sm * gpu->sms / blocks, col_blocks / LEAST_SPLIT_COL_BLOCKS));
    if (first.input.norm.kind != NORM_NONE) splits = 1;
    blocks *= splits;
    /* In one wave, holding more weights early gains more than the neighbours lose. */
    bool deep = !gpu_has_small_sms(gpu) || blocks <= gpu->sms;
    /* Where shallow rings hold the second matrix, the blocks do better with an SM each. */
    bool light = !gpu_has_small_sms(gpu) && blocks <= gpu->sms &&
                 col_blocks * layout_strip_bytes(second.matrix->tiled.code) <=
                     STREAM_GEMV_WARPS * STRIP_RING_BYTES / 2;
    Tiling tiling = stream_gemv(STRIP_ROWS, deep && !light);
    tiling.splits = splits;
    Task *task = add_stream_gemv_pair(planner, (GemmOp[]){first, second}, (Tiling[]){tiling, tiling});
    gpu_limit_occupancy(gpu, &task->launch, light || 2 * blocks <= gpu->sms ? 1 : 2);
}

static bool is_one_plain_matrix(const Projection *projection) {
    return projection->count == 1 && !projection->parts[0].orders;
}

void plan_two_projections(Planner *planner, const Projection *small, GemmOp small_op, const Projection *large,
                          GemmOp large_op) {
    small_op.matrix = small->parts;
    large_op.matrix = large->parts;
    Gemm gemm = describe_gemm(&large_op);
    Tiling tiling = choose_paired_tiling(planner->gpu, &gemm, &planner->tilings);
    if (tiling.kernel != GEMV_STREAM || tiling.splits > 1 || !is_one_plain_matrix(small) ||
        !is_one_plain_matrix(large)) {
        plan_projection(planner, small, small_op);
        plan_projection(planner, large, large_op);
        return;
    }
    /* The small one's blocks start first, and all of a block's warps share a strip. */
    Tiling narrow = tiling;
    narrow.rows = STRIP_ROWS;
    add_stream_gemv_pair(planner, (GemmOp[]){small_op, large_op}, (Tiling[]){narrow, tiling});
}
