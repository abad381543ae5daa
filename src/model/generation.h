/* What a checkpoint says of generating: generation_config.json, or else config.json. */
#pragma once

#include "checkpoint/config.h"
#include "model/model.h"

/* Fills in the stop ids and the request defaults. `model` is config.json, and takes any fault. */
void generation_read(ModelInfo *info, Config model, const char *folder, int vocab);
