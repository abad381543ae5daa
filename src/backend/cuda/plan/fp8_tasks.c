#include "backend/cuda/plan/fp8_tasks.h"

bool gets_fp8_inputs(const Planner *planner, const GpuMatrix *matrix) {
    return !(matrix->codes & ~planner->fp8_codes) && matrix->fp8_group >= gpu_fp8_group(planner->gpu);
}

/* All three matrices take the same runs, and the first two the same gathering of their input. */
bool experts_get_fp8_inputs(const Planner *planner, const GpuMlp *experts) {
    const GpuMatrix *up = experts->fused ? &experts->gate : &experts->up;
    return gets_fp8_inputs(planner, &experts->gate) && gets_fp8_inputs(planner, up) &&
           gets_fp8_inputs(planner, &experts->down) && !experts->gate.orders == !up->orders;
}

View plan_fp8_input(Planner *planner, GemmInput input, int cols) {
    if (input.fp8.data) return input.fp8;
    CHECK(buffer_type(input.x.id) == ELEMENT_BF16);
    int stride = input.stride ? input.stride : cols;
    int threads = ROUND_UP(CEIL_DIV(cols, ROUND_THREAD_COLS), WARP_THREADS);
    View out = planner_buffer(planner, BUFFER_FP8_INPUT, input.rows, fp8_row_bytes(cols));
    Launch launch = threads == WARP_THREADS ? launch_for_short_rows(input.rows, threads)
                                            : (Launch){.grid.x = input.rows, .threads = threads};
    Task *task = planner_add(planner, TASK_ROUND_ROWS, launch);
    task->round_rows = (RoundRows){.x = task_reads(task, input.x, (size_t)(input.rows - 1) * stride + cols),
                                   .cols = cols,
                                   .stride = stride,
                                   .out = task_writes(task, out, out.elements)};
    return out;
}

static int wgmma_tiles(const Gemm *gemm) {
    return CEIL_DIV(gemm->n, FP8_WGMMA_CLUSTER * FP8_TILE_ROWS) * gemm_token_tiles(gemm, FP8_WGMMA_TOKENS);
}

/* For the tiles that are left after the whole waves, whose number is not known with experts. Times count in
 * stages, and passing on so many partial sums takes long. */
static int choose_splits(const Gpu *gpu, const Gemm *gemm) {
    enum { MOST_SPLITS = 6, PUBLISHING = 6, ADDING = 4 };
    int wave = gpu->sms / FP8_WGMMA_CLUSTER;
    int left = gemm->experts ? 0 : wgmma_tiles(gemm) % wave;
    int stages = CEIL_DIV(gemm->k, TILE_COLS);
    int best = 1;
    for (int splits = 2, least = stages; left && splits <= MOST_SPLITS; splits++) {
        int time = CEIL_DIV(left * stages, MIN(wave, left * splits)) + PUBLISHING + ADDING * (splits - 1);
        if (time >= least) continue;
        least = time;
        best = splits;
    }
    return best;
}

static Launch wgmma_launch(const Gpu *gpu, const Gemm *gemm) {
    int blocks =
        FP8_WGMMA_CLUSTER * MIN(gpu->sms / FP8_WGMMA_CLUSTER, wgmma_tiles(gemm) * choose_splits(gpu, gemm));
    CHECK(blocks * FP8_TILE_ROWS * FP8_WGMMA_TOKENS <= SPLIT_K_FLOATS);
    return (Launch){.grid.x = blocks, .threads = FP8_WGMMA_THREADS, .cluster = FP8_WGMMA_CLUSTER};
}

static Launch mma_launch(const Gemm *gemm) {
    enum { BAND_TILES = 16 };
    int token_tiles = gemm_token_tiles(gemm, FP8_MMA_TOKENS);
    int bands = CEIL_DIV(token_tiles, BAND_TILES);
    return (Launch){
        .grid = {.x = CEIL_DIV(token_tiles, bands), .y = CEIL_DIV(gemm->n, FP8_TILE_ROWS), .z = bands},
        .threads = FP8_MMA_THREADS};
}

void plan_fp8_gemm(Planner *planner, Gemm gemm, const GemmOp *op) {
    const Gpu *gpu = planner->gpu;
    CHECK(gpu->fp8 && !gemm.heads && !op->gathers);
    Launch launch = gpu->wgmma ? wgmma_launch(gpu, &gemm) : mma_launch(&gemm);
    launch.shared_bytes = fp8_layout(gemm.weights.code, gpu->wgmma).shared_bytes;
    Task *task = planner_add(planner, gpu->wgmma ? TASK_FP8_WGMMA_GEMM : TASK_FP8_MMA_GEMM, launch);
    *(gpu->wgmma ? &task->fp8_wgmma_gemm : &task->fp8_mma_gemm) =
        (Fp8Gemm){.gemm = bind_all_but_input(task, gemm, op),
                  .x = task_reads(task, op->input.fp8, (size_t)gemm.m * fp8_row_bytes(gemm.k)),
                  .splits = choose_splits(gpu, &gemm)};
}
