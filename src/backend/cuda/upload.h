/* Brings weights to the GPU. Threads read stretches of rows into a few pinned buffers while earlier stretches
 * are copied and packed, so the host never holds a whole matrix. */
#pragma once

#include "backend/cuda/device.h"
#include "backend/cuda/kernels/packed.h"

/* Rows first to first + rows - 1 of `matrix` become the rows to_first + i * to_step of `to`. */
typedef struct {
    const Matrix *matrix;
    int first, rows;
    Packed to;
    int to_first, to_step;
    bool transposed; /* the stretch's columns become rows instead, decoded to BF16 */
} Upload;

/* Set `device` and zero the rest. Uploads are only noted at first, so that a model that does not fit is
 * refused before any of it is read. */
typedef struct {
    CudaDevice *device;
    Upload *uploads;
    size_t count, capacity;
} Uploader;

void upload_later(Uploader *uploader, Upload upload);

/* Does all that was noted, and forgets it. A `label` shows a progress bar. */
bool upload_all(Uploader *uploader, const char *label, Error *error);
void upload_forget(Uploader *uploader);
