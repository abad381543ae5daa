#include "backend/cuda/upload.h"

#include <stdatomic.h>

#include "base/half.h"
#include "base/log.h"
#include "base/pool.h"

enum { STRETCH_BYTES = 4 << 20 };

/* Each worker has a buffer on both sides, and an event that says when the host's is free again. */
typedef struct {
    const Upload *uploads;
    Gpu gpu;
    size_t buffer_bytes;
    uint8_t *host, *device;
    cudaEvent_t *copied;
    Progress progress;
    atomic_size_t done_bytes;
    _Atomic cudaError_t failure;
} Transfer;

static size_t row_bytes(const Matrix *matrix) {
    return matrix_row_bytes(matrix) + (size_t)matrix_groups(matrix) * (sizeof(float) + 1);
}

static size_t staged_bytes(const Upload *upload) {
    size_t each = upload->transposed ? upload->matrix->cols * sizeof(Bf16) : row_bytes(upload->matrix);
    return upload->rows * each;
}

void upload_later(Uploader *uploader, Upload upload) {
    int stretch = upload.transposed
                      ? upload.rows
                      : MAX(1, STRETCH_BYTES / (int)row_bytes(upload.matrix) / TILE_ROWS) * TILE_ROWS;
    for (int done = 0; done < upload.rows; done += stretch) {
        Upload part = upload;
        part.first += done, part.to_first += done * upload.to_step;
        part.rows = MIN(stretch, upload.rows - done);
        RESERVE(uploader->uploads, uploader->capacity, uploader->count + 1);
        uploader->uploads[uploader->count++] = part;
    }
}

static MatrixRows place_rows(const Upload *upload, uint8_t *buffer) {
    uint8_t *scales = buffer + upload->rows * matrix_row_bytes(upload->matrix);
    return (MatrixRows){buffer, (float *)scales,
                        scales + (size_t)upload->rows * matrix_groups(upload->matrix) * sizeof(float)};
}

static void read_transposed(const Upload *upload, Bf16 *out) {
    size_t rows = upload->rows, cols = upload->matrix->cols;
    float *values = xmalloc(rows * cols * sizeof *values);
    matrix_dequantize(upload->matrix, upload->first, upload->rows, values);
    for (size_t col = 0; col < cols; col++)
        for (size_t row = 0; row < rows; row++)
            out[col * rows + row] = bf16_from_float(values[row * cols + col]);
    free(values);
}

static void transfer_one(void *context, int index, int worker) {
    Transfer *transfer = context;
    const Upload *upload = &transfer->uploads[index];
    const Matrix *matrix = upload->matrix;
    uint8_t *host = transfer->host + worker * transfer->buffer_bytes;
    uint8_t *device = transfer->device + worker * transfer->buffer_bytes;
    PackRows pack = {upload->to,     upload->to_first,     upload->to_step, place_rows(upload, device),
                     matrix->format, matrix->tensor_scale, upload->rows,    matrix->cols};

    cudaSetDevice(transfer->gpu.index);
    cudaEventSynchronize(transfer->copied[worker]);
    if (upload->transposed) {
        read_transposed(upload, (Bf16 *)host);
        pack.format.code = CODE_BF16, pack.rows = matrix->cols, pack.cols = upload->rows;
    } else {
        matrix->read(matrix, upload->first, upload->rows, place_rows(upload, host));
    }
    cudaMemcpyAsync(device, host, staged_bytes(upload), cudaMemcpyHostToDevice, transfer->gpu.stream);
    cudaEventRecord(transfer->copied[worker], transfer->gpu.stream);
    launch_pack(&transfer->gpu, &pack);

    cudaError_t status = cudaGetLastError();
    if (status != cudaSuccess) transfer->failure = status;
    size_t done = atomic_fetch_add(&transfer->done_bytes, staged_bytes(upload));
    if (worker == 0 && transfer->progress.label) progress_show(&transfer->progress, done);
}

bool upload_all(Uploader *uploader, const char *label, Error *error) {
    Transfer transfer = {.uploads = uploader->uploads, .gpu = uploader->device->gpu, .progress.label = label};
    transfer.gpu.overlap = false;
    for (size_t i = 0; i < uploader->count; i++) {
        transfer.buffer_bytes =
            MAX(transfer.buffer_bytes, ROUND_UP(staged_bytes(&uploader->uploads[i]), 256));
        transfer.progress.total_bytes += staged_bytes(&uploader->uploads[i]);
    }
    Pool *pool = pool_open(0);
    int workers = pool_threads(pool);
    transfer.copied = xcalloc(workers, sizeof(cudaEvent_t));
    for (int i = 0; i < workers; i++) cudaEventCreateWithFlags(&transfer.copied[i], cudaEventDisableTiming);

    bool ok = cuda_check(cudaMallocHost((void **)&transfer.host, workers * transfer.buffer_bytes), error) &&
              cuda_check(cudaMalloc((void **)&transfer.device, workers * transfer.buffer_bytes), error);
    if (ok) pool_run(pool, (int)uploader->count, transfer_one, &transfer);
    ok = ok && cuda_check(transfer.failure, error) && device_finish(uploader->device, error);
    if (label) progress_end(&transfer.progress);

    for (int i = 0; i < workers; i++) cudaEventDestroy(transfer.copied[i]);
    free((void *)transfer.copied);
    cudaFreeHost(transfer.host);
    cudaFree(transfer.device);
    pool_close(pool);
    upload_forget(uploader);
    return ok;
}

void upload_forget(Uploader *uploader) {
    free(uploader->uploads);
    *uploader = (Uploader){.device = uploader->device};
}
