#include "backend/cuda/measure/matrix_check.h"

#include "backend/cuda/measure/gemm_case.h"

enum { ROTATE_BYTES = 300 << 20, REPLAYS = 3 };

bool cuda_check_matrices(const CudaOptions *options, const MatrixKind *kind, bool fp8_inputs,
                         KindResult *results, int count, Error *error) {
    enum { LEAST_ROUTINGS = 16 };
    CudaDevice device;
    if (!cuda_device_open(&device, options, error)) return false;
    GemmCaseShape shape = {.format = kind->first->format,
                           .shuffled = kind->first->order != NULL,
                           .fp8_inputs = fp8_inputs,
                           .n = kind->rows,
                           .k = kind->cols,
                           .max_m = results[count - 1].tokens,
                           .experts = kind->experts,
                           .top_k = kind->top_k,
                           .rotate_bytes = ROTATE_BYTES};
    if (matrix_groups(kind->first) <= 1) shape.format.group = 0;
    GemmCase *test = gemm_case_open(&device, &shape, error);
    bool ok = test != NULL;
    for (KindResult *result = results; ok && result < results + count; result++) {

        result->error = gemm_case_error(test, result->tokens, NULL);
        result->kernel = gemm_case_kernel(test);
        result->right = result->error < gemm_case_tolerance(&shape);
        int runs = MAX(gemm_case_copies(test), kind->experts ? LEAST_ROUTINGS : 1);
        result->seconds = result->right
                              ? gemm_case_seconds(test, result->tokens, NULL, (Replays){runs, REPLAYS, false})
                              : 0;
        ok = device_finish(&device, error);
    }
    if (test) gemm_case_close(test);
    cuda_device_close(&device);
    return ok;
}
