/* The model families. Each is a Family, defined in a file of this folder, and one row here. */
#pragma once

#include "model/builder.h"

// clang-format off
#define FAMILY_TABLE(ROW)     \
    ROW(GLM4_MOE_FAMILY)      \
    ROW(GLM4_MOE_LITE_FAMILY) \
    ROW(GLM5_NEXT_FAMILY)     \
    ROW(GLM5_NEXT_TEXT_FAMILY) \
    ROW(COHERE2_FAMILY)       \
    ROW(COHERE2_MOE_FAMILY)   \
    ROW(LLAMA_FAMILY)         \
    ROW(QWEN2_FAMILY)         \
    ROW(QWEN3_FAMILY)         \
    ROW(QWEN3_MOE_FAMILY)     \
    ROW(QWEN3_5_FAMILY)       \
    ROW(QWEN3_5_TEXT_FAMILY)  \
    ROW(QWEN3_5_MOE_FAMILY)   \
    ROW(QWEN3_5_MOE_TEXT_FAMILY)
// clang-format on

#define EXPERT_KEYS "num_local_experts num_experts_per_tok moe_intermediate_size norm_topk_prob "

/* `layer` is the MTP layer's number, in a checkpoint that counts it after the others. */
typedef struct {
    void (*add)(Builder *builder, int layer);        /* its DRAFT_OPS operations, after the head */
    Name (*mark)(const Builder *builder, int layer); /* a tensor that only this layer has */
} MtpReader;

typedef struct {
    const char *model_type;
    const char *keys; /* of the config, that it reads beyond those of every family; parted by spaces */

    /* Sets the norm, and adds the embedding, two operations for each layer, and the head. */
    void (*build)(Builder *builder);

    const MtpReader *mtp; /* or NULL */
} Family;

#define DECLARE_FAMILY(name) extern const Family name;
FAMILY_TABLE(DECLARE_FAMILY)

/* By the config's model_type. After a fault, any family. */
const Family *family_find(Config config);

/* False if the family has no MTP layer. The message names those that do. */
bool family_check_mtp(const Family *family, Error *error);
