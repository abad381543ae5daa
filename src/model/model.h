/* A checkpoint folder opened as a Program. Opening checks every tensor that the program uses, and reads no
 * matrix but a stored copy of a tied head: the files stay mapped until model_close. An open Model is
 * immutable, so any thread may use it. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "model/shard.h"

enum { MAX_EOS_IDS = 32 };

typedef struct {
    const char *folder;
    bool dummy;               /* seeded random weights in the config's formats; needs only config.json */
    uint64_t seed;            /* of dummy weights */
    int quantize_bits;        /* 4 or 8 rounds the 16-bit matrices as they are read; 0 leaves them */
    const char *hf_overrides; /* a JSON object whose keys replace config.json's, or NULL */

    bool mtp;            /* also open the MTP layer, which quantize_bits leaves alone */
    bool mtp_if_present; /* but only if the checkpoint has one or, with dummy weights, its config says so */
    const char *mtp_folder; /* another checkpoint of the model to take it from, or NULL */
    int draft_head_bits;    /* 4 or 8 gives drafts a rounded copy of a 16-bit head; 0 shares the head */

    Shard shard;
    bool fingerprint; /* take ModelInfo.fingerprint, which reads a little of many tensors */
    bool evict_pages; /* what was read of the files leaves the page cache, for a GPU that shares the memory */
} ModelOptions;

/* Request defaults from generation_config.json. What it leaves out has the neutral value shown. */
typedef struct {
    double temperature;                         /* 1 */
    double top_p;                               /* 1 */
    double min_p;                               /* 0 */
    double repetition_penalty;                  /* 1 */
    double presence_penalty, frequency_penalty; /* 0 */
    int top_k;                                  /* 0: no limit */
    int max_new_tokens;                         /* 0: no limit */
    bool keep_special_tokens;                   /* false: skip_special_tokens is true */
} GenerationDefaults;

typedef enum {
    MTP_NOT_IN_FAMILY,
    MTP_STORED,
    MTP_DROPPED,
    MTP_UNKNOWN, /* the weights are dummies */
} MtpPresence;

typedef struct {
    const char *family;          /* the config's model_type */
    const char *formats;         /* one line for the log: each format found, with its matrices and bytes */
    const char *mtp_formats;     /* the same for the MTP layer, if it was opened */
    bool quantized;              /* any matrix of the main model is, as stored or on load */
    unsigned narrow_input_codes; /* as checkpoint_narrow_input_codes gives them */
    MtpPresence mtp;             /* in the main checkpoint, opened or not */
    uint64_t fingerprint;        /* of the checkpoints, if it was asked for; equal for copies of them */
    uint64_t files_hash;         /* with that: changes when a file of weights is written or replaced */
    int max_len;                 /* the longest sequence that the config allows, in tokens */
    /* From generation_config.json, else config.json; all below vocab. Add the tokenizer's own eos_token. */
    int32_t eos_ids[MAX_EOS_IDS];
    int eos_count;
    GenerationDefaults defaults;
} ModelInfo;

typedef struct Model Model;

Model *model_open(const ModelOptions *options, Error *error);
const Program *model_program(const Model *model); /* both live until model_close */
const ModelInfo *model_info(const Model *model);
void model_evict_pages(const Model *model); /* the rest, once loading has ended; only with evict_pages */
void model_close(Model *model);             /* NULL is allowed */
