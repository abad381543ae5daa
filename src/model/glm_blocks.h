/* What the GLM families share: their experts, their latent attention and their MTP layer. */
#pragma once

#include "model/families.h"

#define GLM_KEYS                                                                                             \
    EXPERT_KEYS "rms_norm_eps n_routed_experts n_shared_experts routed_scaling_factor scoring_func "         \
                "topk_method n_group topk_group first_k_dense_replace mlp_layer_types "
#define GLM_MLA_KEYS "q_lora_rank kv_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim "

/* `usual_scale` is that of the routed experts. */
void glm_add_mlp_or_experts(Builder *builder, int layer, int usual_dense_layers, double usual_scale);

/* Latent attention without its weights. The caller sets q_norm.eps, which both inner norms then get. */
Mla glm_read_mla(Builder *builder, int rotary_dim);
Mla glm_open_mla(Builder *builder, int layer, Mla shape);

void glm_add_mtp(Builder *builder, int layer, Op attention, double usual_scale);
Name glm_mtp_mark(const Builder *builder, int layer);
