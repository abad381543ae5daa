/* The tensors of a checkpoint folder, mapped read-only. Opening reads only the headers, and checks that every
 * tensor lies inside its file. An open set may be used from any thread. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

enum { MAX_RANK = 4 };

typedef enum {
    DTYPE_BF16,
    DTYPE_F16,
    DTYPE_F32,
    DTYPE_E4M3,
    DTYPE_I8,
    DTYPE_U8,
    DTYPE_I32,
    DTYPE_I64,
    DTYPE_OTHER, /* no reader takes it, and its size is not checked */
} Dtype;

const char *dtype_name(Dtype dtype); /* as files spell it; not for DTYPE_OTHER */

/* Where a tensor was found. Of two with one name, the earlier kind counts. */
typedef enum {
    SOURCE_INDEXED,   /* the index names it */
    SOURCE_SHARD,     /* there is no index, and it is in a shard */
    SOURCE_UNINDEXED, /* it is in a shard, but the index leaves it out */
    SOURCE_SPARE,     /* in another file of the folder, which may be a leftover: only for what is missing */
} TensorSource;

typedef struct {
    const char *name, *file;
    TensorSource source;
    const char *rival_file; /* NULL, or a second spare file that has it too */
    const char *dtype_name;
    Dtype dtype;
    int rank;
    int64_t shape[MAX_RANK]; /* with a higher rank, the first sizes */
    size_t count;            /* of elements */
    const uint8_t *data;     /* row-major, little-endian, at any alignment */
} Tensor;

bool tensor_is_sole(const Tensor *tensor, Error *error); /* false if it has a rival */

typedef struct TensorSet TensorSet;

/* Opens the shards that model.safetensors.index.json names; without it, model.safetensors; without that,
 * every .safetensors file. The folder's other weight files are spare, and passed over if they are damaged. */
TensorSet *tensors_open(const char *folder, Error *error);
const Tensor *tensors_find(const TensorSet *set, const char *name); /* or NULL */
const Tensor *tensors_all(const TensorSet *set, size_t *count);     /* sorted by name */
void tensors_close(TensorSet *set);                                 /* NULL is allowed */

/* A hash of every tensor's name, type and shape, and of a few bytes from some hundreds of them. Spare ones do
 * not count, as machines may have different leftovers. */
uint64_t tensors_fingerprint(const TensorSet *set);

/* A hash of the size and the times of every file, as it was opened. It changes when any weight does. */
uint64_t tensors_files_hash(const TensorSet *set);

/* Readers report roughly how much they have read, which keeps all but a small part of the files out of the
 * process's resident memory. The tensors stay valid. */
void tensors_count_read(TensorSet *set, size_t bytes);
void tensors_drop_pages(const TensorSet *set); /* does so now */

/* From now on, dropped pages also leave the machine's page cache. Before any reader starts. */
void tensors_keep_evicting(TensorSet *set);
