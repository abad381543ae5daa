#include "backend/cuda/probes/kind_kernel.h"

#include "backend/cuda/kernels/direct_experts.h"
#include "backend/cuda/tiling.h"

const char *kind_kernel(const Gpu *gpu, const MatrixKind *kind, int tokens) {
    static const Packed any_experts;
    if (kind->use == USE_LOOKUP) return "lookup";
    CodeType code = kind->first->format.code == CODE_F16 ? CODE_BF16 : kind->first->format.code;
    Matmul product = {.weights.code = code, .m = tokens, .n = kind->rows, .k = kind->cols};
    if (kind->use == USE_EXPERT) {
        if (runs_experts_directly(gpu, tokens) && !kind->split && !kind->first->order &&
            direct_experts_fit(kind->cols, kind->rows, kind->top_k))
            return "direct";
        Route route = {.tokens = tokens, .expert_count = kind->experts, .top_k = kind->top_k};
        route.run_rows = choose_run_rows(gpu, tokens * kind->top_k, kind->experts, 1U << code);
        product.m *= kind->top_k, product.n *= kind->split ? 1 : 2, product.experts = &any_experts;
        product.run_rows = route.run_rows, product.run_count = route_max_runs(&route);
    }
    return family_name(choose_tiling(gpu, &product).family);
}
