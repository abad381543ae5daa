/* A model's weights by name: from the tensors of a folder, or seeded random ones in the formats that the
 * config describes. Results live until checkpoint_close. One thread at a time; the matrices are for any
 * thread.
 *
 * Faults go to the config's Error. After the first, every request returns NULL. */
#pragma once

#include "checkpoint/recipe.h"
#include "checkpoint/tensor.h"

typedef struct {
    const char *folder;
    bool dummy;
    uint64_t seed;
    int quantize_bits; /* 0, 4 or 8 */
    bool evict_pages;  /* as tensors_keep_evicting */
} CheckpointOptions;

typedef struct {
    int rows, cols;
    Role role;
    float deviation; /* of dummy weights; 0 means 1 / sqrt(cols) */
} MatrixSpec;

typedef struct Checkpoint Checkpoint;

Checkpoint *checkpoint_open(const CheckpointOptions *options, Config config);
void checkpoint_close(Checkpoint *checkpoint); /* NULL is allowed */

/* `name` is the module's, without the tensor's suffix, such as "lm_head". */
const Matrix *checkpoint_matrix(Checkpoint *checkpoint, const char *name, MatrixSpec spec);

/* An unquantized matrix whose tensor has just that name, without ".weight". */
const Matrix *checkpoint_parameter(Checkpoint *checkpoint, const char *name, int rows, int cols);

/* Part `index` of an unquantized tensor [stacks, parts_each * rows, cols], counting through all stacks. */
const Matrix *checkpoint_slice(Checkpoint *checkpoint, const char *name, int stacks, int parts_each,
                               int index, MatrixSpec spec);

/* `mean` and `deviation` are those of dummy values. The caller may change the result. */
float *checkpoint_vector(Checkpoint *checkpoint, const char *name, int count, float mean, float deviation);

/* The weights [channels, 1, taps] of a depthwise convolution, as [taps][channels]. */
const float *checkpoint_filters(Checkpoint *checkpoint, const char *name, int channels, int taps);

/* Dummy weights have neither. Spare tensors count for the first, but not for the second. */
const Tensor *checkpoint_find(const Checkpoint *checkpoint, const char *name); /* or NULL */
bool checkpoint_has_module(Checkpoint *checkpoint, const char *name);

/* Whether a module has the same weights as another of its shape. It reads both, up to the first difference.
 */
bool checkpoint_repeats(Checkpoint *checkpoint, const char *name, MatrixSpec spec, const char *other_name,
                        Role other_role);

/* In turn from NULL to NULL, the checkpoint's own tensors that are neither a vector that was handed out nor a
 * matrix's codes. Scales and the like are always among them. */
const Tensor *checkpoint_next_unread(const Checkpoint *checkpoint, const Tensor *previous);

Config checkpoint_config(const Checkpoint *checkpoint); /* what it was opened with */

/* Tells checkpoints apart by their config, the formats handed out so far, and a sample of their tensors. */
uint64_t checkpoint_fingerprint(Checkpoint *checkpoint);

uint64_t checkpoint_files_hash(const Checkpoint *checkpoint); /* as tensors_files_hash; 0 for dummies */

/* Whether any matrix handed out so far has fewer than 16 bits. */
bool checkpoint_is_quantized(const Checkpoint *checkpoint);

/* A bit for each CodeType for whose matrices its settings declare activations of 8 bits or fewer. */
unsigned checkpoint_narrow_input_codes(const Checkpoint *checkpoint);

void checkpoint_evict_pages(const Checkpoint *checkpoint); /* now; only with that option */

/* One line: each format of the matrices handed out so far, with their number and bytes. */
const char *checkpoint_summary(Checkpoint *checkpoint);
