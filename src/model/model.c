#include "model/model.h"

#include <string.h>

#include "base/mix.h"
#include "checkpoint/rounding.h"
#include "model/cache_groups.h"
#include "model/families.h"
#include "model/generation.h"
#include "model/keys.h"
#include "model/unread.h"

struct Model {
    Arena arena;
    Checkpoint *checkpoint, *mtp_checkpoint;
    Program program;
    ModelInfo info;
};

static json_t *read_settings(const char *folder, Error *error) {
    json_t *settings = config_read(folder, "config.json", false, error);
    keys_lift_text_config(settings);
    return settings;
}

static json_t *read_overrides(const char *text, Error *error) {
    json_t *overrides = json_read_text(text, strlen(text), error);
    if (json_is_object(overrides)) return overrides;
    if (overrides)
        error_format(error, "--hf-overrides is %s, expected an object such as {\"num_hidden_layers\": 4}",
                     json_type_name(overrides));
    else
        error_prepend(error, "--hf-overrides");
    json_decref(overrides);
    return NULL;
}

static Builder start_builder(Model *model, Config config) {
    Builder builder = {.config = config, .arena = &model->arena, .stem = "model."};
    builder.hidden = read_width(&builder, "hidden_size");
    builder.vocab = config_int(config, "vocab_size", REQUIRED, 1, MAX_VOCAB);
    builder.layers = config_int(config, "num_hidden_layers", REQUIRED, 1, MAX_LAYERS);
    builder.max_len = config_int(config, "max_position_embeddings", REQUIRED, 1, MAX_POSITIONS);
    config_choice(config, "hidden_act", CHOICES("silu", "swish"));
    builder.ops = ARENA_NEW(&model->arena, Op, 2 * builder.layers + 2 + DRAFT_OPS);
    builder.windows = ARENA_NEW(&model->arena, int, builder.layers + 1);
    return builder;
}

static void add_to_fingerprint(ModelInfo *info, Checkpoint *checkpoint) {
    info->fingerprint = mix64(info->fingerprint) + checkpoint_fingerprint(checkpoint);
    info->files_hash = mix64(info->files_hash) + checkpoint_files_hash(checkpoint);
}

/* `source` is the config that describes the formats in `folder`. */
static void open_mtp_layer(Model *model, const ModelOptions *options, const Family *family, Builder *builder,
                           const char *folder, Config source, int layer) {
    CheckpointOptions weights = {folder, options->dummy, options->seed, .quantize_bits = 0,
                                 .evict_pages = options->evict_pages};
    builder->checkpoint = model->mtp_checkpoint = checkpoint_open(&weights, source);
    if (!builder->checkpoint) return;
    if (options->mtp_folder) choose_stem(builder, source); /* only one of the two may have a vision tower */
    Name mark = family->mtp->mark(builder, layer);
    if (options->dummy || checkpoint_find(builder->checkpoint, mark.text))
        family->mtp->add(builder, layer);
    else
        error_format(
            source.error,
            "%s has no tensor %s, as many tools drop the layer; name a checkpoint that has it, such as "
            "the original, with --speculative-config.model, or use the method ngram",
            folder, mark.text);
}

static bool add_mtp(Model *model, const ModelOptions *options, const Family *family, Builder *builder) {
    Error *error = builder->config.error;
    if (!family_check_mtp(family, error)) return false;

    /* The layer keeps its number if --hf-overrides drops others. */
    const char *folder = options->mtp_folder ? options->mtp_folder : options->folder;
    json_t *settings = read_settings(folder, error);
    Config stored = {settings, "config.json", error};
    if (options->mtp_folder && family_find(stored)->build != family->build)
        config_choice(stored, "model_type", CHOICES(family->model_type));
    int layer = config_int(stored, "num_hidden_layers", builder->layers, 1, MAX_LAYERS);
    if (config_ok(stored))
        open_mtp_layer(model, options, family, builder, folder,
                       options->mtp_folder ? stored : builder->config, layer);
    if (config_ok(stored) && options->fingerprint) add_to_fingerprint(&model->info, model->mtp_checkpoint);
    json_decref(settings);
    if (!config_ok(stored)) return error_wrap(error, "the MTP layer");

    Head *head = &builder->ops[builder->op_count - 1].head;
    if (options->draft_head_bits && code_bits(head->matrix->format.code) == 16)
        head->matrix = arena_keep(&model->arena, rounded_matrix(head->matrix, options->draft_head_bits));
    model->program.draft_ops = builder->ops + model->program.op_count;
    model->program.draft_op_count = DRAFT_OPS;
    model->info.mtp_formats = checkpoint_summary(model->mtp_checkpoint);
    return true;
}

static MtpPresence find_mtp(const Model *model, const ModelOptions *options, const Family *family,
                            const Builder *builder) {
    if (!family->mtp) return MTP_NOT_IN_FAMILY;
    if (options->dummy) return MTP_UNKNOWN;
    Error unused = {0}; /* the file was read before, but --hf-overrides may have changed the number */
    json_t *settings = read_settings(options->folder, &unused);
    int layer = config_int((Config){settings, "config.json", &unused}, "num_hidden_layers", 1, 1, MAX_LAYERS);
    json_decref(settings);
    return checkpoint_find(model->checkpoint, family->mtp->mark(builder, layer).text) ? MTP_STORED
                                                                                      : MTP_DROPPED;
}

static bool wants_mtp(const ModelOptions *options, MtpPresence presence, Config config) {
    if (!options->mtp || !options->mtp_if_present) return options->mtp;
    if (presence != MTP_UNKNOWN) return presence == MTP_STORED;
    const char *key = config_spelling(config, "num_nextn_predict_layers", "mtp_num_hidden_layers");
    return json_integer_value(config_find(config, key)) > 0;
}

static bool build(Model *model, const ModelOptions *options, Config config, const json_t *overrides) {
    const Family *family = family_find(config);
    Builder builder = start_builder(model, config);
    keys_check(family, config);
    if (config_ok(config)) generation_read(&model->info, config, options->folder, builder.vocab);
    if (!config_ok(config)) return false;

    CheckpointOptions source = {options->folder, options->dummy, options->seed, options->quantize_bits,
                                options->evict_pages};
    builder.checkpoint = model->checkpoint = checkpoint_open(&source, config);
    if (!model->checkpoint) return false;
    family->build(&builder);
    unread_check(&builder, overrides);
    if (!config_ok(config)) return false;

    model->program = (Program){
        .hidden = builder.hidden, .vocab = builder.vocab, .ops = builder.ops, .op_count = builder.op_count};
    model->info.mtp = find_mtp(model, options, family, &builder);
    bool mtp = wants_mtp(options, model->info.mtp, config);
    if (mtp && !add_mtp(model, options, family, &builder)) return false;
    if (!shard_program(&model->program, builder.ops, options->shard, &model->arena, config.error))
        return false;
    if (options->fingerprint) add_to_fingerprint(&model->info, model->checkpoint);
    deal_cache_groups(&model->program, builder.ops, builder.windows);
    model->info.family = family->model_type;
    model->info.formats = checkpoint_summary(model->checkpoint);
    model->info.quantized = checkpoint_is_quantized(model->checkpoint);
    model->info.narrow_input_codes = checkpoint_narrow_input_codes(model->checkpoint);
    model->info.max_len = builder.max_len;
    return true;
}

Model *model_open(const ModelOptions *options, Error *error) {
    error->message[0] = 0;
    json_t *settings = read_settings(options->folder, error);
    if (!settings) return NULL;
    Model *model = xcalloc(1, sizeof *model);
    Config config = {settings, options->hf_overrides ? "config.json with --hf-overrides" : "config.json",
                     error};
    json_t *overrides = options->hf_overrides ? read_overrides(options->hf_overrides, error) : NULL;
    if (overrides) keys_override(settings, overrides, error);
    bool ok = config_ok(config) && build(model, options, config, overrides);
    json_decref(overrides);
    json_decref(settings);
    if (ok) return model;
    model_close(model);
    return NULL;
}

const Program *model_program(const Model *model) { return &model->program; }
const ModelInfo *model_info(const Model *model) { return &model->info; }

void model_evict_pages(const Model *model) {
    checkpoint_evict_pages(model->checkpoint);
    if (model->mtp_checkpoint) checkpoint_evict_pages(model->mtp_checkpoint);
}

void model_close(Model *model) {
    if (!model) return;
    checkpoint_close(model->checkpoint);
    checkpoint_close(model->mtp_checkpoint);
    arena_free(&model->arena);
    free(model);
}
