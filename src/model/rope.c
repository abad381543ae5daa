#include "model/rope.h"

#include "base/words.h"

static const double MAX_FACTOR = 1e6;

typedef enum { ROPE_DEFAULT, ROPE_LINEAR, ROPE_LLAMA3, ROPE_YARN } RopeType;

static Config scaling_of(Config config) {
    return config_object(config, config_spelling(config, "rope_scaling", "rope_parameters"));
}

static RopeType type_of(Config scaling) {
    return config_choice(scaling, config_spelling(scaling, "rope_type", "type"),
                         CHOICES("default", "linear", "llama3", "yarn"));
}

/* `rope_parameters` comes last so that its theta outlives a `rope_scaling` that was added to the file. */
static Config holder_of(Config config, const char *key) {
    Config scaling = scaling_of(config);
    if (config_find(scaling, key)) return scaling;
    return config_find(config, key) ? config : config_object(config, "rope_parameters");
}

const json_t *rope_find(Config config, const char *key) { return config_find(holder_of(config, key), key); }

double rope_partial_factor(Config config, double usual) {
    return config_number(holder_of(config, "partial_rotary_factor"), "partial_rotary_factor", usual, 0, 1);
}

static double read_factor(Config scaling) {
    return config_number(scaling, "factor", REQUIRED, 1, MAX_FACTOR);
}

/* Not from builder->max_len, which an earlier layer's scaling may have raised. */
static int original_length(const Builder *builder) {
    const char *key = "original_max_position_embeddings";
    int stated = config_int(builder->config, "max_position_embeddings", REQUIRED, 1, MAX_POSITIONS);
    return config_int(holder_of(builder->config, key), key, stated, 1, MAX_POSITIONS);
}

static void extend_context(Builder *builder, double length) {
    builder->max_len = MAX(builder->max_len, (int)fmin(length, MAX_POSITIONS));
}

static double clamp_unit(double value) { return fmin(fmax(value, 0), 1); }

/* A share of 1 divides the frequency by the whole factor, and a share of 0 keeps it. */
static float stretch(float frequency, double factor, double share) {
    return (float)(frequency * (1 - share + share / factor));
}

static void scale_linear(Builder *builder, Config scaling, int pairs, float *frequencies) {
    double factor = read_factor(scaling);
    for (int j = 0; j < pairs; j++) frequencies[j] = stretch(frequencies[j], factor, 1);
    extend_context(builder, original_length(builder) * factor);
}

static void scale_llama3(Builder *builder, Config scaling, int pairs, float *frequencies) {
    double factor = read_factor(scaling), length = original_length(builder);
    double low = config_number(scaling, "low_freq_factor", REQUIRED, 0, MAX_FACTOR);
    double high = config_number(scaling, "high_freq_factor", REQUIRED, low, MAX_FACTOR);
    for (int j = 0; j < pairs; j++) {
        double turns = length * frequencies[j] / (2 * M_PI);
        frequencies[j] = stretch(frequencies[j], factor, 1 - clamp_unit((turns - low) / (high - low)));
    }
}

static double yarn_gain(Config scaling, double weight) {
    return 1 + 0.1 * weight * log(read_factor(scaling));
}

static double read_weight(Config scaling, const char *key) { return config_number(scaling, key, 0, 0, 1000); }

/* Returns the factor on cos and sin. */
static double scale_yarn(Builder *builder, Config scaling, double theta, int pairs, float *frequencies) {
    double factor = read_factor(scaling), length = original_length(builder);
    double fast = config_number(scaling, "beta_fast", 32, 1e-6, MAX_FACTOR);
    double slow = config_number(scaling, "beta_slow", 1, 1e-6, MAX_FACTOR);
    /* The pairs that turn so many times over the original context. */
    double low = pairs * log(length / (2 * M_PI * fast)) / log(theta);
    double high = pairs * log(length / (2 * M_PI * slow)) / log(theta);
    bool truncate = config_bool(scaling, "truncate", true);
    low = fmax(truncate ? floor(low) : low, 0);
    high = fmin(truncate ? ceil(high) : high, 2 * pairs - 1);
    for (int j = 0; j < pairs; j++)
        frequencies[j] = stretch(frequencies[j], factor, clamp_unit((j - low) / (high - low)));
    extend_context(builder, length * factor);

    double own = read_weight(scaling, "mscale"), all = read_weight(scaling, "mscale_all_dim");
    double usual =
        own > 0 && all > 0 ? yarn_gain(scaling, own) / yarn_gain(scaling, all) : yarn_gain(scaling, 1);
    return config_number(scaling, "attention_factor", usual, 1e-6, MAX_FACTOR);
}

double rope_latent_gain(Config config) {
    Config scaling = scaling_of(config);
    return type_of(scaling) == ROPE_YARN ? pow(yarn_gain(scaling, read_weight(scaling, "mscale_all_dim")), 2)
                                         : 1;
}

/* Any other key is a mistake, or belongs to a kind of RoPE that is not implemented. Published
 * configs have attn_factor and finetuned, which neither transformers nor vLLM applies. Those of mrope
 * change nothing for text. */
static void check_keys(Config scaling) {
    static const char common[] =
        "rope_type type rope_theta partial_rotary_factor mrope_section mrope_interleaved";
    static const char of_scaling[] =
        "factor original_max_position_embeddings max_position_embeddings low_freq_factor high_freq_factor "
        "beta_fast beta_slow truncate mscale mscale_all_dim attention_factor attn_factor finetuned";
    bool has_type = config_find(scaling, "rope_type") || config_find(scaling, "type");
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)scaling.object, key, value) {
        if (json_is_null(value) || is_listed(common, " ", key)) continue;
        if (!is_listed(of_scaling, " ", key))
            config_fail(scaling,
                        "\"rope_scaling\" or \"rope_parameters\" has the key \"%.100s\", which is not "
                        "supported; correct it, or leave it out",
                        key);
        else if (!has_type)
            config_fail(scaling,
                        "\"rope_scaling\" or \"rope_parameters\" has \"%s\" but no \"rope_type\"; add one of "
                        "linear, llama3 and yarn",
                        key);
    }
}

Rope rope_read(Builder *builder, int dims, bool interleaved) {
    Config config = builder->config, scaling = scaling_of(config);
    if (dims % 2 != 0)
        config_fail(config, "a head would rotate %d values, expected an even number; check \"head_dim\"",
                    dims);
    if (config_find(scaling, "full_attention") || config_find(scaling, "sliding_attention"))
        config_fail(config,
                    "\"rope_parameters\" by layer type are not supported; give one set for all layers");
    double theta = config_number(holder_of(config, "rope_theta"), "rope_theta", 10000, 2, 1e18);
    int pairs = dims / 2;
    float *frequencies = ARENA_NEW(builder->arena, float, pairs + 1);
    /* Rounded at each step as PyTorch does: a long context magnifies the last bit. */
    for (int j = 0; j < pairs; j++) frequencies[j] = 1 / powf((float)theta, (float)(2 * j) / (float)dims);
    Rope rope = {dims, interleaved, 1, frequencies};
    switch (type_of(scaling)) {
    case ROPE_DEFAULT: break;
    case ROPE_LINEAR: scale_linear(builder, scaling, pairs, frequencies); break;
    case ROPE_LLAMA3: scale_llama3(builder, scaling, pairs, frequencies); break;
    case ROPE_YARN: rope.scale = (float)scale_yarn(builder, scaling, theta, pairs, frequencies); break;
    }
    check_keys(scaling);
    return rope;
}

void rope_lift_keys(json_t *settings) {
    static const char *const keys[] = {"rope_theta", "partial_rotary_factor"};
    Error unused = {0}; /* reading the table reports it */
    Config config = {settings, "", &unused};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        json_t *value = json_object_get(holder_of(config, keys[i]).object, keys[i]);
        if (value) json_object_set(settings, keys[i], value);
        json_object_del(json_object_get(settings, "rope_scaling"), keys[i]);
        json_object_del(json_object_get(settings, "rope_parameters"), keys[i]);
    }
}
