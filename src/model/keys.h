/* The keys of config.json as a whole: replacing some, and refusing those that nothing would apply. */
#pragma once

#include "model/families.h"

/* A model with a vision tower keeps its text model's keys in "text_config". This moves them to the top, and
 * leaves that object empty. A cohere2_vision may wrap either of two families, so it takes its text model's
 * type. NULL is allowed. */
void keys_lift_text_config(json_t *settings);

/* Lays `overrides` over `settings`, without the stored keys that would outrank them. It refuses a key that
 * neither the model's family nor the file knows, which is likely misspelt. */
void keys_override(json_t *settings, json_t *overrides, Error *error);

/* Refuses keys by which other architectures change the arithmetic, unless the family reads them or their
 * value changes nothing. */
void keys_check(const Family *family, Config config);
