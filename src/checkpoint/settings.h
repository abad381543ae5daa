/* What the quantization settings of several tools spell alike. Faults go to the config's Error. */
#pragma once

#include <string.h>

#include "checkpoint/rules.h"

CodeType settings_code(Config config, const char *key, int usual_bits); /* CODE_INT4 or CODE_INT8 */
int settings_group(Config config, const char *key, int fallback);       /* 0 for the whole row */
void settings_block(Config config, const char *key, Scheme *scheme);    /* leaves it alone without the key */

/* GPTQModel and AutoRound can rotate a layer's input as it runs. Without that, its weights give nonsense. */
void settings_refuse_rotation(Config config);

/* An entry of a list of modules. */
const char *settings_name(Config config, const json_t *list, size_t index);

/* Adds a rule for each entry of `list`, which may be NULL. Entries may be lists themselves. */
void settings_add_names(Rules *rules, Config config, const json_t *list, MatchKind kind, Scheme scheme);
