/* What a config turns into. tests/models compares the arithmetic of every family with transformers. */
#include <math.h>

#include "checkpoint/scratch.h"
#include "model/model.h"
#include "model/one_layer.h"

#define SIZES                                                                                                \
    "'hidden_size': 64, 'intermediate_size': 96, 'vocab_size': 50, 'num_hidden_layers': 2,"                  \
    "'num_attention_heads': 2, 'max_position_embeddings': 100, 'eos_token_id': 7, 'num_experts': 2,"         \
    "'n_routed_experts': 4, 'num_experts_per_tok': 2, 'moe_intermediate_size': 32, 'q_lora_rank': 32,"       \
    "'kv_lora_rank': 64, 'qk_rope_head_dim': 16, 'qk_nope_head_dim': 48, 'v_head_dim': 32"

#define DELTA_SIZES                                                                                          \
    "'full_attention_interval': 2, 'linear_num_key_heads': 2, 'linear_num_value_heads': 4,"                  \
    "'linear_key_head_dim': 16, 'linear_value_head_dim': 32, 'linear_conv_kernel_dim': 4"

/* Each with what it needs beside SIZES. */
static const struct {
    const char *name, *keys;
} FAMILIES[] = {
    {"llama", ""},
    {"qwen2", ""},
    {"qwen3", ""},
    {"qwen3_moe", ""},
    {"qwen3_5", DELTA_SIZES},
    {"qwen3_5_moe", DELTA_SIZES ", 'shared_expert_intermediate_size': 32"},
    {"cohere2", ""},
    {"cohere2_moe", "'first_k_dense_replace': 1, 'prefix_dense_intermediate_size': 64"},
    {"glm4_moe", ""},
    {"glm4_moe_lite", ""},
    {"glm5_next", "'layer_types': ['linear_attention', 'deepseek_sparse_attention'],"
                  "'mlp_layer_types': ['dense', 'sparse'], 'qk_rope_head_dim': 0, 'index_n_heads': 16,"
                  "'index_head_dim': 32, 'index_topk': 24, 'index_kpool': 4, 'hc_mult': 4,"
                  "'linear_attn_config': {'num_heads': 2, 'head_dim': 32}"},
};

static Model *try_open(Scratch *scratch, const char *family, const char *overrides, ModelOptions options) {
    char *config = xasprintf("{'model_type': '%s', " SIZES "}", family), *keys = requote(overrides);
    put_json(scratch, "config.json", config);
    options.folder = scratch->folder;
    options.hf_overrides = keys;
    Model *model = model_open(&options, &scratch->error);
    free(config);
    free(keys);
    return model;
}

static Model *open_dummy(Scratch *scratch, const char *family, const char *overrides) {
    Model *model = try_open(scratch, family, overrides, (ModelOptions){.dummy = true});
    assert_string_equal(scratch->error.message, "");
    return model;
}

static void assert_refused(Scratch *scratch, const char *family, const char *overrides, const char *words) {
    assert_null(try_open(scratch, family, overrides, (ModelOptions){.dummy = true}));
    assert_says(&scratch->error, words);
}

/* Every layer must have a slice of its own, in a group with its window. Returns the unused slices. */
static int check_cache_groups(Scratch *scratch, int layers, int full_layers) {
    char *keys = xasprintf("{'num_hidden_layers': %d, 'max_window_layers': %d, 'use_sliding_window': true,"
                           "'sliding_window': 9}",
                           layers, full_layers);
    Model *model = open_dummy(scratch, "qwen2", keys);
    const Program *program = model_program(model);
    bool taken[MAX_CACHE_GROUPS][64] = {0};
    assert_in_range(program->cache_groups, 1, MAX_CACHE_GROUPS);
    assert_int_equal(program->cache_width, 2 * 64);
    for (int layer = 0; layer < layers; layer++) {
        CacheSlice slice = program->ops[1 + 2 * layer].gqa.cache;
        assert_true(slice.group < program->cache_groups && slice.layer < program->cache_layers);
        assert_int_equal(program->windows[slice.group], layer < full_layers ? 0 : 9);
        assert_false(taken[slice.group][slice.layer]);
        taken[slice.group][slice.layer] = true;
    }
    int unused = program->cache_groups * program->cache_layers - layers;
    model_close(model);
    free(keys);
    return unused;
}

static void layers_are_dealt_into_cache_groups(void **state) {
    for (int layers = 1; layers < 30; layers += 3)
        for (int full = 0; full <= layers; full++)
            assert_true(check_cache_groups(*state, layers, full) <= layers / 4);
    assert_int_equal(check_cache_groups(*state, 64, 16), 0);
}

static void an_override_of_rope_scaling_keeps_theta_and_extends_the_context(void **state) {
    Model *model = open_dummy(*state, "llama",
                              "{'rope_parameters': {'rope_theta': 65536}, 'rope_scaling': {'type': 'linear', "
                              "'factor': 4}}");
    Rope rope = model_program(model)->ops[1].gqa.rope;
    assert_int_equal(rope.dims, 32);
    for (int j = 0; j < 16; j++) assert_true(rope.frequencies[j] == ldexpf(0.25F, -j));
    assert_int_equal(model_info(model)->max_len, 400);
    model_close(model);
}

static void generation_config_outranks_the_config(void **state) {
    Model *model = open_dummy(*state, "llama", "{}");
    const ModelInfo *info = model_info(model);
    assert_true(info->eos_count == 1 && info->eos_ids[0] == 7 && info->defaults.temperature == 1);
    model_close(model);

    put_json(*state, "generation_config.json",
             "{'eos_token_id': [3, 50, 4], 'temperature': 0.5, 'top_k': -1}");
    info = model_info(model = open_dummy(*state, "llama", "{}"));
    assert_true(info->eos_count == 2 && info->eos_ids[0] == 3 && info->eos_ids[1] == 4);
    assert_true(info->defaults.temperature == 0.5 && info->defaults.top_p == 1 && info->defaults.top_k == 0);
    model_close(model);

    put_json(*state, "generation_config.json", "{'top_p': 2}");
    assert_refused(*state, "llama", "{}", "generation_config.json: \"top_p\" is 2");
}

static void quantizing_on_load_spares_routers_and_packed_matrices(void **state) {
    const char *keys = "{'tie_word_embeddings': true, 'quantization_config': {'quant_method': 'awq',"
                       "'group_size': 32, 'modules_to_not_convert': ['shared_experts']}}";
    Model *model = try_open(*state, "glm4_moe", keys, (ModelOptions){.dummy = true, .quantize_bits = 8});
    const Op *ops = model_program(model)->ops;
    assert_int_equal(ops[4].moe.router->format.code, CODE_BF16);
    assert_int_equal(ops[4].moe.experts[3].down.matrix->format.code, CODE_INT4);
    assert_int_equal(ops[4].moe.shared->up.matrix->format.code, CODE_INT8);
    assert_int_equal(ops[5].head.matrix->format.code, CODE_INT8);
    assert_ptr_equal(ops[5].head.matrix, ops[0].embed);
    assert_non_null(strstr(model_info(model)->formats, "int8 per row (4 matrices"));
    model_close(model);
}

/* For `nibble check`. Under desc_act, the first inputs would be parts of all groups, and need padding. */
static void a_narrowed_mlp_in_activation_order_is_not_padded(void **state) {
    Model *model = open_dummy(*state, "llama",
                              "{'intermediate_size': 4096, 'quantization_config': {'quant_method': 'gptq',"
                              "'group_size': 32, 'desc_act': true}}");
    assert_non_null(model_program(model)->ops[2].mlp.down.matrix->order);
    Arena arena = {0};
    Program layer =
        program_one_layer(model_program(model), (OneLayerOptions){.for_comparison = true}, &arena);
    const Mlp *mlp = &layer.ops[2].mlp;
    assert_int_equal(mlp->gate.matrix->rows, 2048);
    assert_int_equal(mlp->up.matrix->rows, 2048);
    assert_int_equal(mlp->down.matrix->cols, 2048);
    arena_free(&arena);
    model_close(model);
}

/* Each run of `run` values holds its number. */
static void add_counting(Scratch *scratch, const char *name, const char *shape, int count, int run) {
    float *values = xcalloc((size_t)count, sizeof *values);
    for (int i = 0; i < count; i++) values[i] = floorf((float)i / (float)run);
    add_tensor(scratch, name, "F32", shape, values, (size_t)count * sizeof *values);
    free(values);
}

static float last_weight(const Matrix *matrix) {
    float row[64];
    matrix_dequantize(matrix, matrix->rows - 1, 1, row);
    return row[matrix->cols - 1];
}

static void stacked_experts_are_sliced(void **state) {
    static const struct {
        const char *name, *shape;
        int count;
    } tensors[] = {
        {"model.embed_tokens.weight", "50,64", 3200},
        {"model.norm.weight", "64", 64},
        {"model.layers.0.input_layernorm.weight", "64", 64},
        {"model.layers.0.post_attention_layernorm.weight", "64", 64},
        {"model.layers.0.self_attn.q_proj.weight", "64,64", 4096},
        {"model.layers.0.self_attn.k_proj.weight", "64,64", 4096},
        {"model.layers.0.self_attn.v_proj.weight", "64,64", 4096},
        {"model.layers.0.self_attn.o_proj.weight", "64,64", 4096},
        {"model.layers.0.self_attn.q_norm.weight", "32", 32},
        {"model.layers.0.self_attn.k_norm.weight", "32", 32},
        {"model.layers.0.mlp.gate.weight", "2,64", 128},
        {"model.layers.0.mlp.experts.gate_up_proj", "2,64,64", 8192},
        {"model.layers.0.mlp.experts.down_proj", "2,64,32", 4096},
    };
    for (size_t i = 0; i < COUNT_OF(tensors); i++)
        add_counting(*state, tensors[i].name, tensors[i].shape, tensors[i].count, 32 * 64);
    put_shard(*state, "model.safetensors");
    Model *model = try_open(*state, "qwen3_moe", "{'num_hidden_layers': 1, 'tie_word_embeddings': true}",
                            (ModelOptions){0});
    assert_non_null(model);
    const Mlp *second = &model_program(model)->ops[2].moe.experts[1];
    assert_true(last_weight(second->gate.matrix) == 2 && last_weight(second->up.matrix) == 3);
    assert_true(last_weight(second->down.matrix) == 1);
    model_close(model);
}

static void bad_configs_name_their_fault(void **state) {
    static const char *const cases[][3] = {
        {"llama", "{", "--hf-overrides: invalid JSON"},
        {"llama", "[1]", "--hf-overrides is an array"},
        {"llama", "{'model_type': null}", "\"model_type\" is missing"},
        {"llama", "{'hidden_size': null}", "\"hidden_size\" is missing"},
        {"llama", "{'intermediate_size': 100}", "down_proj would have 100 columns"},
        {"llama", "{'head_dim': 512}", "\"head_dim\" is 512"},
        {"llama", "{'num_attention_heads': 4, 'num_key_value_heads': 3}", "divisor"},
        {"llama", "{'eos_token_id': ['</s>']}", "eos_token_id"},
        {"llama", "{'rope_scaling': {'rope_type': 'yarn'}}", "\"factor\" is missing"},
        {"llama", "{'rope_parameters': {'full_attention': {}}}", "by layer type"},
        {"llama", "{'quantization_config': {'quant_method': 'gptq', 'group_size': 16}}", "multiple of 32"},
        {"cohere2", "{'layer_types': ['full_attention']}", "layer 1 of 2"},
        {"glm4_moe", "{'n_group': 2}", "n_group"},
        {"glm4_moe", "{'scoring_func': 'softmax'}", "softmax"},
        {"glm4_moe_lite", "{'q_lora_rank': null}", "q_lora_rank"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_refused(*state, cases[i][0], cases[i][1], cases[i][2]);
}

static void try_any_value(Scratch *scratch, const char *family, const json_t *own_keys, const char *key) {
    static const char *const values[] = {"0",    "-1",         "1",     "3",  "1.5",
                                         "1e30", "2147483647", "\"8\"", "[]", "null"};
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        json_t *changed = json_deep_copy(own_keys);
        json_object_set_new(changed, key, json_loads(values[i], JSON_DECODE_ANY, NULL));
        char *keys = json_dumps(changed, 0);
        Model *model = try_open(scratch, family, keys, (ModelOptions){.dummy = true});
        assert_true(model ? program_bytes_per_token(model_program(model)) > 0 : scratch->error.message[0]);
        model_close(model);
        free(keys);
        json_decref(changed);
    }
}

static void any_value_of_a_size_opens_or_is_refused(void **state) {
    Scratch *scratch = *state;
    for (size_t i = 0; i < COUNT_OF(FAMILIES); i++) {
        char *text = xasprintf("{%s}", FAMILIES[i].keys);
        scratch->error = (Error){0};
        model_close(open_dummy(scratch, FAMILIES[i].name, text));
        json_t *own_keys = parse_quoted(text);
        json_t *sizes = parse_quoted(
            "{" SIZES ", 'head_dim': 0, 'num_key_value_heads': 0, 'n_shared_experts': 0,"
            "'sliding_window_pattern': 0, 'decoder_sparse_step': 0, 'partial_rotary_factor': 0}");
        json_object_update(sizes, own_keys);
        const char *key;
        json_t *usual;
        json_object_foreach(sizes, key, usual) try_any_value(scratch, FAMILIES[i].name, own_keys, key);
        json_decref(sizes);
        json_decref(own_keys);
        free(text);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(layers_are_dealt_into_cache_groups),
        SCRATCH_TEST(an_override_of_rope_scaling_keeps_theta_and_extends_the_context),
        SCRATCH_TEST(generation_config_outranks_the_config),
        SCRATCH_TEST(quantizing_on_load_spares_routers_and_packed_matrices),
        SCRATCH_TEST(a_narrowed_mlp_in_activation_order_is_not_padded),
        SCRATCH_TEST(stacked_experts_are_sliced),
        SCRATCH_TEST(bad_configs_name_their_fault),
        SCRATCH_TEST(any_value_of_a_size_opens_or_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
