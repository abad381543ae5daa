/* Matrices on the GPU, and products with them. Matrices that read the same input are joined where their
 * formats allow, and run one by one where not, so any mix of formats works. */
#pragma once

#include "backend/cuda/kernels/direct_experts.h"
#include "backend/cuda/upload.h"
#include "model/program.h"

/* One matrix, one for each head, or one for each expert. */
typedef struct {
    int n, k, heads;
    int padding; /* a row of x is so much shorter than k; see matrix.h */
    Packed packed;
    const Packed *experts;
    size_t expert_step; /* bytes from one to the next; 0 if their formats differ */

    unsigned codes;               /* a bit for each CodeType in use */
    const int32_t *const *orders; /* as launch_reorder takes them; NULL if no matrix has an order */
    const float *bias;
} Weights;

/* Results that lie side by side in a row. */
typedef struct {
    Weights parts[3];
    int count;
} Projection;

/* If `joined`, `gate` holds the gate's and the up matrix's rows in turn. */
typedef struct {
    Weights gate, up, down;
    bool joined;
} MlpWeights;

Weights weights_of(Uploader *uploader, Linear linear);
Projection projection_of(Uploader *uploader, const Linear *linears, int count);

/* `experts` is 0 for one dense MLP. */
MlpWeights mlp_weights_of(Uploader *uploader, const Mlp *mlps, int experts);

/* Head h is `rows` rows of the matrix from first + h * step on, or their transpose. */
Weights weights_per_head(Uploader *uploader, const Matrix *matrix, int heads, int first, int step, int rows,
                         bool transposed);

typedef struct {
    const Gpu *gpu;
    float *split;
    Bf16 *reordered;      /* room for any x whose weights have an order */
    const Tiling *tiling; /* for tests and tuning; NULL, or one that does not fit, chooses by shape */
} Multiplier;

float *split_space_of(CudaDevice *device);

/* `product` gives the operands; the weights' own fields are filled in. Strides and a scale of 0 mean dense
 * rows and 1. */
Matmul product_with(const Multiplier *multiplier, const Weights *weights, Matmul product);

/* These launch such a product. */
void multiply(const Multiplier *multiplier, const Weights *weights, Matmul product);
void project(const Multiplier *multiplier, const Projection *projection, Matmul product);

/* product.y = silu(gate x) * up x */
void multiply_gated(const Multiplier *multiplier, const MlpWeights *mlp, Matmul product);

/* out[i] = the MLP of sorted row i's expert, on its token's row of x. `inner` is scratch. */
void multiply_experts(const Multiplier *multiplier, const MlpWeights *experts, const Route *route,
                      const Bf16 *x, Bf16 *inner, Bf16 *out);

/* Gate and up are joined, and no matrix has a column order. */
bool is_plain_mlp(const MlpWeights *mlp);

/* Fills in the routed experts of `direct`, if that path can take them. */
bool direct_experts_of(const MlpWeights *experts, DirectExperts *direct);

/* Gives a route the buffers for its results. */
void route_take_memory(Route *route, CudaDevice *device, size_t pairs);
