/* Turns the model argument of a command line into a local folder, downloading it if need be.
 * The cache has the layout and the locks of huggingface_hub, so each uses what the other fetched.
 * Reads the environment (see docs/getting-started.md) and blocks: call it at start-up, from one thread. */
#pragma once

#include "base/error.h"

typedef struct {
    const char *model;        /* a folder, or a Hugging Face id such as "Qwen/Qwen3-8B" */
    const char *revision;     /* a branch, tag or commit; NULL means "main". Unused for a plain folder. */
    const char *download_dir; /* the cache; NULL means the standard one */
    const char *token;        /* NULL or empty means the environment's, or the saved one */
    bool skip_weights;        /* configuration, tokenizer and chat template only */
    bool only_mtp;            /* of the weights, only the files that hold the MTP layer */
} HubOptions;

/* Returns the folder, which the caller frees, or NULL. */
char *hub_resolve(const HubOptions *options, Error *error);
