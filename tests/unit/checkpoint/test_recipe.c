#include "checkpoint/recipe.h"
#include "checkpoint/scratch.h"

#define Q_PROJ "model.layers.1.self_attn.q_proj"
#define EXPERT "model.layers.12.mlp.experts.3.up_proj"

static Recipe *open_recipe(Scratch *scratch, const char *settings) {
    json_t *config = json_pack("{so}", "quantization_config", parse_quoted(settings));
    scratch->error.message[0] = 0;
    Recipe *recipe = recipe_open((Config){config, "config.json", &scratch->error}, scratch->folder);
    json_decref(config);
    return recipe;
}

/* `expected` is "plain", or the code, the group, and z for zero points or r for reordered. */
static void assert_scheme(Scratch *scratch, const char *settings, const char *module, Role role,
                          const char *expected) {
    static const char *const codes[] = {"plain", "plain", "int4", "int8", "fp8", "fp4"};
    Recipe *recipe = open_recipe(scratch, settings);
    assert_string_equal(scratch->error.message, "");
    Scheme scheme = recipe_scheme(recipe, module, role);
    char found[32] = "plain";
    if (scheme.method)
        snprintf(found, sizeof found, "%s/%d%s%s", codes[scheme.format.code], scheme.format.group,
                 scheme.format.has_zeros ? "z" : "", scheme.reordered ? "r" : "");
    assert_string_equal(found, expected);
    recipe_close(recipe);
}

static void gptq_rules_put_exclusions_first_and_never_merge(void **state) {
    const char *settings =
        "{'quant_method': 'gptq', 'bits': 4, 'group_size': 64, 'desc_act': true, 'dynamic': {"
        "'self_attn': {'group_size': 32}, '+:.*[.]1[.]': {'bits': 8},"
        "'.*qkv_proj': {'sym': false}, '.*mlp.experts$': {'group_size': -1},"
        "'-:.*o_proj': {}}}";
    assert_scheme(*state, settings, Q_PROJ, ROLE_LINEAR, "int8/64r");
    assert_scheme(*state, settings, "model.layers.1.self_attn.o_proj", ROLE_LINEAR, "plain");
    assert_scheme(*state, settings, "model.layers.2.self_attn.k_proj", ROLE_LINEAR, "int4/64zr");
    assert_scheme(*state, settings, EXPERT, ROLE_LINEAR, "int4/0r");
    assert_scheme(*state, settings, "model.layers.2.mlp.down_proj", ROLE_LINEAR, "int4/64r");
    assert_scheme(*state, settings, "lm_head", ROLE_HEAD, "plain");
    assert_scheme(*state, settings, "model.layers.1.mlp.gate", ROLE_ROUTER, "plain");
}

static void gptq_may_list_its_modules_and_pack_the_head(void **state) {
    const char *settings =
        "{'quant_method': 'gptq', 'lm_head': true, 'modules_in_block_to_quantize': [['self_attn.q_proj']]}";
    assert_scheme(*state, settings, Q_PROJ, ROLE_LINEAR, "int4/128");
    assert_scheme(*state, settings, EXPERT, ROLE_LINEAR, "plain");
    assert_scheme(*state, settings, "lm_head", ROLE_HEAD, "int4/128");
    assert_scheme(*state, settings, "model.embed_tokens", ROLE_EMBEDDING, "plain");
}

static void compressed_tensors_prefers_names_then_patterns_then_classes(void **state) {
    const char *settings =
        "{'quant_method': 'compressed-tensors', 'format': 'mixed-precision', 'ignore': ['re:.*o_proj$'],"
        "'config_groups': {"
        "'a': {'targets': ['Linear'], 'weights': {'num_bits': 4, 'type': 'float'}},"
        "'b': {'targets': ['re:.*self_attn'], 'weights': {'num_bits': 8, 'type': 'float'}},"
        "'c': {'targets': ['" Q_PROJ "', 'Embedding'],"
        "      'weights': {'num_bits': 4, 'group_size': 32, 'symmetric': false, 'actorder': 'group'}}}}";
    assert_scheme(*state, settings, Q_PROJ, ROLE_LINEAR, "int4/32zr");
    assert_scheme(*state, settings, "model.embed_tokens", ROLE_EMBEDDING, "int4/32zr");
    assert_scheme(*state, settings, "model.layers.1.self_attn.k_proj", ROLE_LINEAR, "fp8/0");
    assert_scheme(*state, settings, "model.layers.1.self_attn.o_proj", ROLE_LINEAR, "plain");
    assert_scheme(*state, settings, "lm_head", ROLE_HEAD, "fp4/16");
}

static void files_beside_the_config_stand_in_for_it(void **state) {
    assert_scheme(*state, "{}", EXPERT, ROLE_LINEAR, "plain");
    put_json(*state, "hf_quant_config.json",
             "{'quantization': {'quant_algo': 'NVFP4', 'exclude_modules': ['*.self_attn*', 'lm_head']}}");
    assert_scheme(*state, "{}", EXPERT, ROLE_LINEAR, "fp4/16");
    assert_scheme(*state, "{}", Q_PROJ, ROLE_LINEAR, "plain");
    assert_scheme(*state, "{}", "lm_head", ROLE_HEAD, "plain");
    put_json(*state, "quant_config.json",
             "{'w_bit': 4, 'q_group_size': 64, 'version': 'GEMM', 'modules_to_not_convert': ['self_attn']}");
    assert_scheme(*state, "{}", EXPERT, ROLE_LINEAR, "int4/64z");
    assert_scheme(*state, "{}", Q_PROJ, ROLE_LINEAR, "plain");
    put_json(*state, "quantize_config.json", "{'bits': 8, 'group_size': 32}");
    assert_scheme(*state, "{}", EXPERT, ROLE_LINEAR, "int8/32");
    assert_scheme(*state, "{'quant_method': 'fp8'}", EXPERT, ROLE_LINEAR, "fp8/0");
}

static void settings_that_change_what_tensors_mean_are_refused(void **state) {
    static const char *const cases[][2] = {
        {"{'quant_method': 'hqq'}", "hqq"},
        {"{'bits': 4}", "quant_method"},
        {"{'quant_method': 'gptq', 'bits': 3}", "\"bits\" is 3"},
        {"{'quant_method': 'gptq', 'sym': 'yes'}", "\"sym\" is \"yes\""},
        {"{'quant_method': 'gptq', 'format': 'bitblas'}", "bitblas"},
        {"{'quant_method': 'gptq', 'pack_dtype': 'int16'}", "int16"},
        {"{'quant_method': 'gptq', 'is_marlin_format': true}", "marlin"},
        {"{'quant_method': 'gptq', 'dynamic': {'-:(': {}}}", "no regular expression"},
        {"{'quant_method': 'awq', 'version': 'gemv_fast'}", "gemv_fast"},
        {"{'quant_method': 'awq', 'bits': 8}", "AWQ"},
        {"{'quant_method': 'awq', 'modules_to_not_convert': [1]}", "expected strings"},
        {"{'quant_method': 'fp8', 'weight_block_size': [128]}", "weight_block_size"},
        {"{'quant_method': 'modelopt', 'quant_algo': 'W4A8_AWQ'}", "W4A8_AWQ"},
        {"{'config_groups': {}, 'sparsity_config': {'format': 'sparse-bitmask'}}", "sparsity_config"},
        {"{'config_groups': {'g': {'format': 'marlin-24'}}}", "marlin-24"},
        {"{'config_groups': {'g': {'weights': {'num_bits': 7}}}}", "\"num_bits\" is 7"},
    };
    Scratch *scratch = *state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_null(open_recipe(scratch, cases[i][0]));
        assert_says(&scratch->error, cases[i][1]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(gptq_rules_put_exclusions_first_and_never_merge),
        SCRATCH_TEST(gptq_may_list_its_modules_and_pack_the_head),
        SCRATCH_TEST(compressed_tensors_prefers_names_then_patterns_then_classes),
        SCRATCH_TEST(files_beside_the_config_stand_in_for_it),
        SCRATCH_TEST(settings_that_change_what_tensors_mean_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
