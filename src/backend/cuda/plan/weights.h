/* Where a model's matrices lie on the GPU. Matrices that read the same input are fused into one where their
 * formats allow, and stay apart where not, so any mix of formats works. Nothing is read or copied here: that
 * is only noted, so that a model that does not fit is refused at once. */
#pragma once

#include "backend/cuda/kernels/weights/layout.h"
#include "backend/cuda/plan/allocator.h"
#include "model/program.h"

/* One matrix, one for each head, or one for each expert. */
typedef struct {
    int n, k, heads;
    int padding;       /* a row of x is so much shorter than k; see matrix.h */
    TiledMatrix tiled; /* the first */
    size_t bytes;      /* of all the tiles */
    const TiledMatrix *experts;
    size_t expert_step; /* bytes from one to the next; 0 if their formats differ, or they move */
    bool alike;         /* all have the first one's format */
    bool offloaded;     /* TASK_FETCH_EXPERTS writes `experts`, and the tiles that it points to */

    unsigned codes;               /* a bit for each CodeType in use */
    const int32_t *const *orders; /* as PermuteColumns takes them; NULL if no matrix has an order */
    const float *bias;
    int fp8_group; /* the least matrix_fp8_group of its parts */
} GpuMatrix;

/* Matrices whose results lie side by side in a row. */
typedef struct {
    GpuMatrix parts[5];
    int count;
} Projection;

/* If `fused`, `gate` holds the gate's and the up matrix's rows in turn. */
typedef struct {
    GpuMatrix gate, up, down;
    bool fused;
    float limit; /* as in Mlp; experts share it */
} GpuMlp;

/* Rows first to first + rows - 1 of `matrix` become the rows to_first + i * to_step of `to`. */
typedef struct {
    const Matrix *matrix;
    int first, rows;
    TiledMatrix to;
    int to_first, to_step;
    bool transposed; /* the columns become rows instead, dequantized to BF16 */

    /* NULL, or the host memory in which `to` lies, with the rest of its layer's experts. */
    uint8_t *host;
    size_t host_bytes;
} MatrixUpload;

typedef struct {
    void *to;
    void *data; /* the list's own copy */
    size_t bytes;
} VectorUpload;

/* Set `allocator` and zero the rest. */
typedef struct {
    Allocator *allocator;
    MatrixUpload *matrices;
    VectorUpload *vectors;
    size_t matrix_count, matrix_capacity, vector_count, vector_capacity;
    uint8_t *workspace; /* on the device, with room for any host_bytes */
} Uploads;

void uploads_free(Uploads *uploads);

/* Where a copy of host data will lie, or NULL for NULL. */
void *place_vector(Uploads *uploads, const void *data, size_t bytes);

GpuMatrix place_linear(Uploads *uploads, Linear linear);
Projection place_projection(Uploads *uploads, const Linear *linears, int count);

/* `experts` is 0 for one dense MLP. */
GpuMlp place_mlp(Uploads *uploads, const Mlp *mlps, int experts);

/* An expert's matrices side by side, from the gate on, each with room for its layer's widest format. */
typedef struct {
    size_t up_at, down_at, bytes;
} ExpertLayout;

ExpertLayout expert_layout(const Mlp *mlps, int experts);

/* As place_mlp, but the tiles go to `host`, in that layout. */
GpuMlp place_experts_at(Uploads *uploads, const Mlp *mlps, int experts, uint8_t *host);

/* Head h is `rows` rows of the matrix from first + h * step on, or their transpose. */
typedef struct {
    int heads, first, step, rows;
    bool transposed;
} HeadSlices;

GpuMatrix place_heads(Uploads *uploads, const Matrix *matrix, HeadSlices slices);

/* A symmetric INT8 matrix of the same shape, with a scale for each row of a tile. It lies nowhere yet. */
GpuMatrix describe_int8_copy(const GpuMatrix *matrix);

/* Whether two matrices with one input can be one GEMM. */
bool gpu_can_fuse(const Matrix *a, const Matrix *b);

static inline bool mlp_permutes(const GpuMlp *mlp) {
    return mlp->gate.orders || mlp->up.orders || mlp->down.orders;
}
