#include "backend/cuda/upload.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "base/half.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/pool.h"

/* The workers' buffers on the GPU come out of what the memory plan leaves to the driver. */
enum { PIECE_BYTES = 4 << 20, MAX_WORKERS = 24 };

/* A worker fills one of its buffers on the host while the other is being copied. */
enum { HOST_BUFFERS = 2 };

typedef struct {
    unsigned pieces;                  /* that it has read */
    cudaEvent_t copied[HOST_BUFFERS]; /* after which each buffer is free again */
} Worker;

struct Transfer {
    MatrixUpload *pieces;
    size_t count, capacity;
    size_t first;       /* of the pieces that the pool is running */
    uint8_t *workspace; /* as in Uploads */
    int gpu_index;
    cudaStream_t stream;
    pthread_t thread; /* that runs the pool */
    Pool *pool;
    size_t buffer_bytes;
    uint8_t *host, *device;
    Worker workers[MAX_WORKERS];
    Progress progress;
    atomic_size_t done_bytes;
    _Atomic cudaError_t failure;
};

static size_t row_bytes(const Matrix *matrix) {
    return matrix_row_bytes(matrix) + (size_t)matrix_groups(matrix) * (sizeof(float) + 1);
}

static size_t staged_bytes(const MatrixUpload *upload) {
    size_t each = upload->transposed ? upload->matrix->cols * sizeof(Bf16) : row_bytes(upload->matrix);
    return upload->rows * each;
}

static void cut_into_pieces(Transfer *transfer, const MatrixUpload *upload) {
    int rows = MAX(1, PIECE_BYTES / (int)row_bytes(upload->matrix) / TILE_ROWS) * TILE_ROWS;
    if (upload->transposed) rows = upload->rows;
    for (int done = 0; done < upload->rows; done += rows) {
        MatrixUpload piece = *upload;
        piece.first += done;
        piece.to_first += done * upload->to_step;
        piece.rows = MIN(rows, upload->rows - done);
        RESERVE(transfer->pieces, transfer->capacity, transfer->count + 1);
        transfer->pieces[transfer->count++] = piece;
        transfer->buffer_bytes =
            MAX(transfer->buffer_bytes, ROUND_UP(staged_bytes(&piece), DEVICE_ALIGNMENT));
        transfer->progress.total_bytes += staged_bytes(&piece);
    }
}

static MatrixRows place_rows(const MatrixUpload *upload, uint8_t *buffer) {
    uint8_t *scales = buffer + upload->rows * matrix_row_bytes(upload->matrix);
    return (MatrixRows){buffer, (float *)scales,
                        scales + (size_t)upload->rows * matrix_groups(upload->matrix) * sizeof(float)};
}

static void read_transposed(const MatrixUpload *upload, Bf16 *out) {
    size_t rows = upload->rows;
    size_t cols = upload->matrix->cols;
    float *values = xmalloc(rows * cols * sizeof *values);
    matrix_dequantize(upload->matrix, upload->first, upload->rows, values);
    for (size_t col = 0; col < cols; col++)
        for (size_t row = 0; row < rows; row++)
            out[col * rows + row] = bf16_from_float(values[row * cols + col]);
    free(values);
}

static void pack_rows(const PackRows *pack, cudaStream_t stream) {
    int last_row = pack->first_row + (pack->rows - 1) * pack->row_step;
    Grid grid = {.x = CEIL_DIV(pack->cols, TILE_COLS),
                 .y = last_row / TILE_ROWS - pack->first_row / TILE_ROWS + 1,
                 .z = 1};
    launch_pack(&(Launch){.grid = grid, .threads = PACK_THREADS, .stream = stream}, pack);
}

static void transfer_one(void *context, int index, int worker) {
    Transfer *transfer = context;
    const MatrixUpload *upload = &transfer->pieces[transfer->first + index];
    const Matrix *matrix = upload->matrix;
    unsigned turn = transfer->workers[worker].pieces++ % HOST_BUFFERS;
    cudaEvent_t copied = transfer->workers[worker].copied[turn];
    uint8_t *host = transfer->host + (worker * HOST_BUFFERS + turn) * transfer->buffer_bytes;
    uint8_t *device = transfer->device + worker * transfer->buffer_bytes;
    PackRows pack = {.to = upload->to,
                     .first_row = upload->to_first,
                     .row_step = upload->to_step,
                     .from = place_rows(upload, device),
                     .format = matrix->format,
                     .tensor_scale = matrix->tensor_scale,
                     .rows = upload->rows,
                     .cols = matrix->cols};
    if (upload->host) pack.to.tiles = transfer->workspace + (upload->to.tiles - upload->host);

    cudaSetDevice(transfer->gpu_index);
    cudaEventSynchronize(copied);
    if (upload->transposed) {
        read_transposed(upload, (Bf16 *)host);
        pack.format.code = CODE_BF16;
        pack.rows = matrix->cols;
        pack.cols = upload->rows;
    } else {
        matrix->read(matrix, upload->first, upload->rows, place_rows(upload, host));
    }
    cudaMemcpyAsync(device, host, staged_bytes(upload), cudaMemcpyHostToDevice, transfer->stream);
    cudaEventRecord(copied, transfer->stream);
    pack_rows(&pack, transfer->stream);

    cudaError_t status = cudaGetLastError();
    if (status != cudaSuccess) transfer->failure = status;
    size_t done = atomic_fetch_add(&transfer->done_bytes, staged_bytes(upload));
    if (worker == 0 && transfer->progress.label) progress_show(&transfer->progress, done);
}

/* Runs the next pieces that have one destination: the device, or one layer's host memory. Packing straight
 * into that would cross the bus in many small writes. */
static void transfer_next(Transfer *transfer) {
    const MatrixUpload *first = &transfer->pieces[transfer->first];
    int count = 1;
    while (transfer->first + count < transfer->count && first[count].host == first->host) count++;
    if (first->host) cudaMemsetAsync(transfer->workspace, 0, first->host_bytes, transfer->stream);
    pool_run(transfer->pool, count, transfer_one, transfer);
    if (first->host)
        cudaMemcpyAsync(first->host, transfer->workspace, first->host_bytes, cudaMemcpyDefault,
                        transfer->stream);
    transfer->first += count;
    cudaError_t status = cudaGetLastError();
    if (status != cudaSuccess) transfer->failure = status;
}

static void *transfer_all(void *context) {
    Transfer *transfer = context;
    cudaSetDevice(transfer->gpu_index);
    while (transfer->first < transfer->count) transfer_next(transfer);
    if (transfer->progress.label) progress_end(&transfer->progress);
    return NULL;
}

static bool open_workers(Transfer *transfer, Error *error) {
    transfer->pool = pool_open(MIN(machine_processors(""), MAX_WORKERS));
    int workers = pool_threads(transfer->pool);
    for (Worker *worker = transfer->workers; worker < transfer->workers + workers; worker++)
        for (int i = 0; i < HOST_BUFFERS; i++)
            cudaEventCreateWithFlags(&worker->copied[i], cudaEventDisableTiming);
    size_t bytes = workers * transfer->buffer_bytes;
    return cuda_check(cudaStreamCreateWithFlags(&transfer->stream, cudaStreamNonBlocking), error) &&
           cuda_check(cudaMallocHost((void **)&transfer->host, HOST_BUFFERS * bytes), error) &&
           cuda_check(cudaMalloc((void **)&transfer->device, bytes), error);
}

static void transfer_free(Transfer *transfer) {
    for (int worker = 0; worker < pool_threads(transfer->pool); worker++)
        for (int i = 0; i < HOST_BUFFERS; i++) cudaEventDestroy(transfer->workers[worker].copied[i]);
    if (transfer->stream) cudaStreamDestroy(transfer->stream);
    cudaFreeHost(transfer->host);
    cudaFree(transfer->device);
    pool_close(transfer->pool);
    free(transfer->pieces);
    free(transfer);
}

Transfer *upload_start(const CudaDevice *device, const Uploads *uploads, const char *label, Error *error) {
    Transfer *transfer = xcalloc(1, sizeof *transfer);
    transfer->gpu_index = device->index;
    transfer->workspace = uploads->workspace;
    transfer->progress.label = label;
    for (size_t i = 0; i < uploads->vector_count; i++) {
        const VectorUpload *vector = &uploads->vectors[i];
        cudaMemcpyAsync(vector->to, vector->data, vector->bytes, cudaMemcpyHostToDevice,
                        device->streams[MAIN_STREAM]);
    }
    for (size_t i = 0; i < uploads->matrix_count; i++) cut_into_pieces(transfer, &uploads->matrices[i]);
    if (open_workers(transfer, error) && device_finish(device, error)) {
        int failure = pthread_create(&transfer->thread, NULL, transfer_all, transfer);
        if (!failure) return transfer;
        error_format(error, "cannot start a thread to load the weights: %s", strerror(failure));
    }
    transfer_free(transfer);
    return NULL;
}

bool upload_finish(Transfer *transfer, Error *error) {
    pthread_join(transfer->thread, NULL);
    bool ok =
        cuda_check(transfer->failure, error) && cuda_check(cudaStreamSynchronize(transfer->stream), error);
    transfer_free(transfer);
    return ok;
}
