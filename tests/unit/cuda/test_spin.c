/* A spin-wait for something that never comes ends, and is named. That ends the process's use of the GPU, so
 * this program has one case. Needs a GPU. */
#include <string.h>

#include "backend/cuda/executor.h"
#include "backend/cuda/plan/gemm_tasks.h"
#include "cuda/gpu.h"

static void missing_partial_sums_are_reported(void **state) {
    (void)state;
    enum { COLS = 2 * TILE_COLS };
    CudaDevice device;
    Error error;
    assert_true(cuda_device_open(&device, &(CudaOptions){0}, &error));
    Workspaces workspaces = {.split_k[MAIN_STREAM] = device_alloc(&device, SPLIT_K_FLOATS * sizeof(float))};
    device_prepare_workspaces(&device, &workspaces);
    workspaces.guard.limit = 1;

    int tile_bytes = TILE_STRIPS * layout_strip_bytes(CODE_BF16);
    GpuMatrix matrix = {.n = TILE_ROWS,
                        .k = COLS,
                        .codes = 1 << CODE_BF16,
                        .tiled = {.tiles = device_alloc(&device, 2 * (size_t)tile_bytes),
                                  .tile_bytes = tile_bytes,
                                  .code = CODE_BF16}};
    View x = {.id = BUFFER_NORMED, .data = device_alloc(&device, COLS * sizeof(Bf16)), .elements = COLS};
    View y = {
        .id = BUFFER_QKV, .data = device_alloc(&device, TILE_ROWS * sizeof(Bf16)), .elements = TILE_ROWS};
    TaskList list = {0};
    Planner planner = planner_start(&device.gpu, NULL, &list);
    planner.tiling = &(Tiling){.kernel = GEMV_STREAM, .tokens = GEMV_TOKENS, .rows = TILE_ROWS, .splits = 2};
    plan_gemm(&planner, (GemmOp){.matrix = &matrix, .input = {.x = x, .rows = 1}, .y = y});
    schedule_tasks(&list, &device.gpu, &workspaces);
    executor_run(&(Executor){.device = &device}, &list, 0, 1);
    assert_true(device_finish(&device, &error));

    /* The second block now takes itself for the last split of the next row block, which has no first. */
    list.tasks->stream_gemv.grid.row_blocks = 0;
    executor_run(&(Executor){.device = &device}, &list, 0, 1);
    assert_false(device_finish(&device, &error));
    assert_non_null(strstr(error.message, "gave up waiting for another block's split-K partial sums"));
    free(list.tasks);
}

int main(void) {
    if (!find_gpu()) return status_without_gpu();
    const struct CMUnitTest tests[] = {cmocka_unit_test(missing_partial_sums_are_reported)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
