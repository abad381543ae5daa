/* The quantized formats of checkpoints. Each is one file, which defines a WeightFormat, and one row here. */
#pragma once

#include "checkpoint/settings.h"
#include "checkpoint/stored.h"

// clang-format off
#define FORMAT_TABLE(ROW)  \
    ROW(GPTQ_FORMAT)       \
    ROW(AWQ_FORMAT)        \
    ROW(COMPRESSED_FORMAT) \
    ROW(FP8_FORMAT)        \
    ROW(NVFP4_FORMAT)      \
    ROW(AUTO_ROUND_FORMAT)
// clang-format on

/* Checks a module's tensors and says where they lie. `stored` comes with its name and shape, and with
 * row-major codes as the way to read them. */
typedef bool MatrixReader(const Module *module, const Tensor *codes, StoredMatrix *stored);

typedef struct WeightFormat {
    /* Which settings are this format's. Early versions of each tool wrote no "quant_method". */
    const char *const *quant_methods; /* CHOICES of its names, the usual one first */
    const char *const *telltale_keys; /* NULL, or CHOICES of keys that stand in for it */
    const char *side_file;            /* NULL, or a file that holds the settings if config.json has none */
    void (*read_settings)(Recipe *recipe, Config settings);

    /* Which tensors are. `codes` is the module's tensor `packed_suffix`, or its `weight` if no format claims
     * a packed one. The first row that claims it reads it, whichever format the settings name. */
    const char *packed_suffix; /* or NULL */
    bool (*claims)(const Module *module, const Tensor *codes,
                   bool packed); /* NULL: it has no tensors of its own */
    MatrixReader *open;
} WeightFormat;

#define DECLARE_FORMAT(name) extern const WeightFormat name;
FORMAT_TABLE(DECLARE_FORMAT)

#define FORMAT_ADDRESS(name) &name,
static const WeightFormat *const FORMATS[] = {FORMAT_TABLE(FORMAT_ADDRESS)};
enum { FORMAT_COUNT = sizeof FORMATS / sizeof(const WeightFormat *) };

MatrixReader plain_open; /* for a `weight` that no format claims */

enum { MX_GROUP = 32 }; /* the columns that share a scale in MXFP8 */

/* compressed-tensors has settings for it too. */
#define NVFP4_MATRIX ((MatrixFormat){.code = CODE_FP4, .scale = SCALE_BF16, .group = 16})
