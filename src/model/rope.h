/* Rotary positions, from either spelling of the config: `rope_parameters`, or top-level keys and
 * `rope_scaling`. */
#pragma once

#include "model/builder.h"

/* Builds the frequency table, and raises the builder's max_len if the scaling extends the context. */
Rope rope_read(Builder *builder, int dims, bool interleaved);

const json_t *rope_find(Config config, const char *key); /* wherever it stands; or NULL */
double rope_partial_factor(Config config, double usual);

/* What YaRN multiplies the scores of latent attention by; 1 without it. */
double rope_latent_gain(Config config);

/* Moves theta and the rotated share to the top level, where an override can replace them, and where one that
 * replaces the scaling leaves them alone. */
void rope_lift_keys(json_t *settings);
