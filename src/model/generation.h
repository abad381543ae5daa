/* What a checkpoint says of generating: generation_config.json, and config.json for stop ids that it lacks.
 */
#pragma once

#include "checkpoint/config.h"
#include "model/model.h"

#define GENERATION_FILE "generation_config.json"

extern const GenerationDefaults NEUTRAL_DEFAULTS;

/* Replaces the defaults that `config` has keys for. generation_knows says which keys count. */
void generation_lay_over(GenerationDefaults *defaults, Config config);
bool generation_knows(const char *key);

/* Fills in the stop ids and the request defaults. `model` is config.json, and takes any fault. */
void generation_read(ModelInfo *info, Config model, const char *folder, int vocab);
