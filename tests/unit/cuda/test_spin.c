/* A spin-wait for something that never comes ends, and is named. That ends the process's use of the GPU, so
 * each case has a process of its own. Needs a GPU. */
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "backend/cuda/executor.h"
#include "backend/cuda/plan/gemm_tasks.h"
#include "cuda/gpu.h"

enum { COLS = 2 * TILE_COLS };

/* Plans a GEMM of one token, with the shortest limit, and checks that it runs. */
static TaskList plan_sound_gemm(CudaDevice *device, Tiling tiling) {
    Workspaces workspaces = {.split_k[MAIN_STREAM] = device_alloc(device, SPLIT_K_FLOATS * sizeof(float))};
    device_prepare_workspaces(device, &workspaces);
    workspaces.guard.limit = 1;

    int tile_bytes = TILE_STRIPS * layout_strip_bytes(CODE_BF16);
    GpuMatrix matrix = {.n = TILE_ROWS,
                        .k = COLS,
                        .codes = 1 << CODE_BF16,
                        .tiled = {.tiles = device_alloc(device, 2 * (size_t)tile_bytes),
                                  .tile_bytes = tile_bytes,
                                  .code = CODE_BF16}};
    View x = {.id = BUFFER_NORMED, .data = device_alloc(device, COLS * sizeof(Bf16)), .elements = COLS};
    View y = {
        .id = BUFFER_QKV, .data = device_alloc(device, TILE_ROWS * sizeof(Bf16)), .elements = TILE_ROWS};
    TaskList list = {0};
    Planner planner = planner_start(&device->gpu, NULL, &list);
    planner.tiling = &tiling;
    plan_gemm(&planner, (GemmOp){.matrix = &matrix, .input = {.x = x, .rows = 1}, .y = y});
    schedule_tasks(&list, &device->gpu, &workspaces);
    executor_run(&(Executor){.device = device}, &list, 0, 1);
    Error error;
    assert_true(device_finish(device, &error));
    return list;
}

static void expect_fault(const CudaDevice *device, TaskList list, const char *words) {
    Error error;
    executor_run(&(Executor){.device = device}, &list, 0, 1);
    assert_false(device_finish(device, &error));
    assert_non_null(strstr(error.message, words));
    free(list.tasks);
}

static void missing_partial_sums_are_reported(void **state) {
    (void)state;
    CudaDevice device;
    Error error;
    assert_true(cuda_device_open(&device, &(CudaOptions){0}, &error));
    TaskList list = plan_sound_gemm(
        &device, (Tiling){.kernel = GEMV_STREAM, .tokens = GEMV_TOKENS, .rows = TILE_ROWS, .splits = 2});

    /* The second block now takes itself for the last split of the next row block, which has no first. */
    list.tasks->stream_gemv.grid.row_blocks = 0;
    expect_fault(&device, list, "gave up waiting for another block's split-K partial sums");
}

/* The ring holds all of this GEMM, so only the producer's last wait can notice. */
static void stuck_consumers_are_reported(void **state) {
    (void)state;
    CudaDevice device;
    Error error;
    assert_true(cuda_device_open(&device, &(CudaOptions){0}, &error));
    if (!device.gpu.wgmma) skip();
    int tile = 0;
    while (WGMMA_TILES[tile].blocks_per_sm > 1) tile++;
    TaskList list = plan_sound_gemm(&device, (Tiling){.kernel = GEMM_WGMMA,
                                                      .tokens = WGMMA_TILES[tile].tokens,
                                                      .rows = WGMMA_TILES[tile].rows,
                                                      .tile = tile,
                                                      .splits = 1});

    /* Gathered rows need the arrival of all four producer warps. */
    list.tasks->wgmma_gemm.gemm.x_rows = device_alloc(&device, sizeof(int32_t));
    list.tasks->launch.threads -= WARP_THREADS;
    expect_fault(&device, list, "gave up waiting for an mbarrier");
}

int main(void) {
    const struct CMUnitTest cases[][1] = {{cmocka_unit_test(missing_partial_sums_are_reported)},
                                          {cmocka_unit_test(stuck_consumers_are_reported)}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        if (fork() == 0)
            return find_gpu() ? cmocka_run_group_tests(cases[i], NULL, NULL) : status_without_gpu();
        int status = 0;
        if (wait(&status) < 0 || !WIFEXITED(status)) return 1;
        if (WEXITSTATUS(status)) return WEXITSTATUS(status);
    }
    return 0;
}
