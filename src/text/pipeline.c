#include "text/pipeline.h"

#include <string.h>

#include "text/token_list.h"
#include "text/vocabulary.h"

/* What a ByteLevel pre-tokenizer means by use_regex. */
static const char gpt2_pattern[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

typedef struct {
    Pipeline *pipeline;
    bool has_byte_level, has_template;
    int decoder_count;
    Error *error;
} Reader;

typedef bool ReadStep(Reader *reader, const json_t *step);

static bool has_type(const json_t *step, const char *type) {
    return strcmp(json_member_text(step, "type"), type) == 0;
}

static bool unsupported(Reader *reader, const char *what, const char *name, const char *supported) {
    return error_set(reader->error, "the %s '%s' is not supported; expected %s", what, name, supported);
}

/* Calls `read` for a step, or for each step of a Sequence, which lists them under `list_key`. */
static bool read_steps(Reader *reader, const json_t *step, const char *list_key, ReadStep *read) {
    if (!step || json_is_null(step)) return true;
    if (!has_type(step, "Sequence")) return read(reader, step);
    const json_t *list = json_object_get(step, list_key);
    if (!json_is_array(list)) return error_set(reader->error, "a Sequence lacks its list '%s'", list_key);
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!read_steps(reader, json_array_get(list, i), list_key, read)) return false;
    return true;
}

static bool read_normalizer(Reader *reader, const json_t *step) {
    reader->pipeline->nfc = true;
    return has_type(step, "NFC") ||
           unsupported(reader, "normalizer", json_member_text(step, "type"), "NFC or none");
}

static bool add_split(Reader *reader, const char *source, bool drops_gaps) {
    Pipeline *pipeline = reader->pipeline;
    if (pipeline->split_count == MAX_SPLITS)
        return error_set(reader->error, "more than %d pre-tokenizers are not supported", MAX_SPLITS);
    Pattern *pattern = pattern_open(source, reader->error);
    if (pattern) pipeline->splits[pipeline->split_count++] = (Split){pattern, drops_gaps};
    return pattern != NULL;
}

static bool read_split(Reader *reader, const json_t *step) {
    const char *behavior = json_member_text(step, "behavior");
    bool drops_gaps = strcmp(behavior, "Removed") == 0 && json_member_is_true(step, "invert");
    if (!drops_gaps && strcmp(behavior, "Isolated") != 0)
        return unsupported(reader, "Split behavior", behavior, "Isolated, or Removed with invert");
    const char *source = json_member_text(json_object_get(step, "pattern"), "Regex");
    if (!*source) return error_set(reader->error, "a Split whose pattern is not a Regex is not supported");
    return add_split(reader, source, drops_gaps);
}

static bool read_pre_tokenizer(Reader *reader, const json_t *step) {
    const char *type = json_member_text(step, "type");
    if (reader->has_byte_level) return unsupported(reader, "pre-tokenizer", type, "none after ByteLevel");
    if (has_type(step, "Split")) return read_split(reader, step);
    if (has_type(step, "Digits"))
        return add_split(reader, json_member_is_true(step, "individual_digits") ? "\\p{N}" : "\\p{N}+",
                         false);
    if (!has_type(step, "ByteLevel"))
        return unsupported(reader, "pre-tokenizer", type, "Split, Digits or ByteLevel");
    if (json_member_is_true(step, "add_prefix_space"))
        return unsupported(reader, "option", "add_prefix_space", "false");
    reader->has_byte_level = true;
    return json_is_false(json_object_get(step, "use_regex")) || add_split(reader, gpt2_pattern, false);
}

static bool read_template(Reader *reader, const json_t *step) {
    const json_t *parts = json_object_get(step, "single");
    int text_count = 0;
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *part = json_array_get(parts, i);
        if (json_object_get(part, "Sequence")) {
            text_count++;
            continue;
        }
        const char *name = json_member_text(json_object_get(part, "SpecialToken"), "id");
        const json_t *ids =
            json_object_get(json_object_get(json_object_get(step, "special_tokens"), name), "ids");
        if (!json_is_array(ids))
            return error_set(reader->error, "the post-processor has no ids for '%s'", name);
        for (size_t j = 0; j < json_array_size(ids); j++) {
            const json_t *id = json_array_get(ids, j);
            if (!json_is_integer(id) || json_integer_value(id) < 0 || json_integer_value(id) > MAX_TOKEN_ID)
                return error_set(reader->error, "the post-processor has a bad id for '%s'", name);
            token_list_push(text_count ? &reader->pipeline->suffix : &reader->pipeline->prefix,
                            (int32_t)json_integer_value(id));
        }
    }
    return text_count == 1 ||
           error_set(reader->error, "the post-processor holds the text %d times; expected once", text_count);
}

static bool read_post_processor(Reader *reader, const json_t *step) {
    if (has_type(step, "ByteLevel")) return true; /* it only moves offsets */
    if (!has_type(step, "TemplateProcessing") || reader->has_template)
        return unsupported(reader, "post-processor", json_member_text(step, "type"),
                           "ByteLevel or one TemplateProcessing");
    reader->has_template = true;
    return read_template(reader, step);
}

static bool read_decoder(Reader *reader, const json_t *step) {
    reader->decoder_count++;
    return has_type(step, "ByteLevel") ||
           unsupported(reader, "decoder", json_member_text(step, "type"), "ByteLevel");
}

static bool check_model(Reader *reader, const json_t *model) {
    /* Old files name no type. */
    if (*json_member_text(model, "type") && !has_type(model, "BPE"))
        return unsupported(reader, "model", json_member_text(model, "type"), "byte-level BPE");
    static const char *const options[] = {"byte_fallback", "dropout", "continuing_subword_prefix",
                                          "end_of_word_suffix"};
    for (size_t i = 0; i < COUNT_OF(options); i++) {
        const json_t *value = json_object_get(model, options[i]);
        if (json_is_true(value) || json_number_value(value) != 0 || json_string_length(value))
            return unsupported(reader, "option", options[i], "plain byte-level BPE");
    }
    return true;
}

bool pipeline_read(Pipeline *pipeline, const json_t *root, Error *error) {
    Reader reader = {.pipeline = pipeline, .error = error};
    if (!check_model(&reader, json_object_get(root, "model")) ||
        !read_steps(&reader, json_object_get(root, "normalizer"), "normalizers", read_normalizer) ||
        !read_steps(&reader, json_object_get(root, "pre_tokenizer"), "pretokenizers", read_pre_tokenizer) ||
        !read_steps(&reader, json_object_get(root, "post_processor"), "processors", read_post_processor) ||
        !read_steps(&reader, json_object_get(root, "decoder"), "decoders", read_decoder))
        return false;
    if (!reader.has_byte_level) return error_set(error, "there is no ByteLevel pre-tokenizer; expected one");
    return reader.decoder_count == 1 ||
           error_set(error, "there are %d ByteLevel decoders; expected one", reader.decoder_count);
}

void pipeline_free(Pipeline *pipeline) {
    for (int i = 0; i < pipeline->split_count; i++) pattern_close(pipeline->splits[i].pattern);
    free(pipeline->prefix.ids);
    free(pipeline->suffix.ids);
}
