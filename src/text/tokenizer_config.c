#include "text/tokenizer_config.h"

#include <string.h>
#include <sys/stat.h>

#include "base/memory.h"

typedef enum { CLASS_PLAIN, CLASS_GPT2, CLASS_QWEN2, CLASS_QWEN3_5, CLASS_COHERE } Class;

/* Qwen3.5 counts combining marks as letters. */
#define QWEN_PARTS(letters)                                                                                  \
    "{`normalizer`: {`type`: `NFC`}, `pre_tokenizer`: {`type`: `Sequence`, `pretokenizers`: ["               \
    "{`type`: `Split`, `behavior`: `Isolated`, `pattern`: {`Regex`: `"                                       \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\\\r\\\\n\\\\p{L}\\\\p{N}]?[" letters "]+|\\\\p{N}|"                    \
    " ?[^\\\\s" letters "\\\\p{N}]+[\\\\r\\\\n]*|\\\\s*[\\\\r\\\\n]+|\\\\s+(?!\\\\S)|\\\\s+`}},"             \
    "{`type`: `ByteLevel`, `use_regex`: false}]}}"
#define QWEN_DEFAULTS                                                                                        \
    "{`eos_token`: `<|endoftext|>`, `unk_token`: `<|endoftext|>`, `pad_token`: `<|endoftext|>`}"

/* For each class, the parts of tokenizer.json that it replaces, and its defaults for tokenizer_config.json.
 */
static const struct {
    const char *name, *parts, *defaults;
} classes[] = {
    [CLASS_PLAIN] = {"", "{}", "{}"},
    [CLASS_GPT2] =
        {"GPT2Tokenizer", "{`normalizer`: null, `pre_tokenizer`: {`type`: `ByteLevel`}}",
         "{`bos_token`: `<|endoftext|>`, `eos_token`: `<|endoftext|>`, `unk_token`: `<|endoftext|>`}"},
    [CLASS_QWEN2] = {"Qwen2Tokenizer", QWEN_PARTS("\\\\p{L}"), QWEN_DEFAULTS},
    [CLASS_QWEN3_5] = {"Qwen3_5Tokenizer", QWEN_PARTS("\\\\p{L}\\\\p{M}"), QWEN_DEFAULTS},
    [CLASS_COHERE] =
        {"CohereTokenizer",
         "{`normalizer`: {`type`: `NFC`}, `pre_tokenizer`: {`type`: `Sequence`, `pretokenizers`: ["
         "{`type`: `Digits`, `individual_digits`: true}, {`type`: `ByteLevel`}]}}",
         "{`bos_token`: `<BOS_TOKEN>`, `eos_token`: `<|END_OF_TURN_TOKEN|>`, `unk_token`: `<UNK>`,"
         "`sep_token`: `<SEP>`, `pad_token`: `<PAD>`, `cls_token`: `<CLS>`,"
         "`mask_token`: `<MASK_TOKEN>`}"},
};

static const char *const standard_roles[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                             "pad_token", "cls_token", "mask_token"};

typedef struct {
    json_t *model_config, *config, *special_tokens_map, *legacy_added;
    Class class;
    json_t *named;    /* role -> token object */
    json_t *extras;   /* special tokens without a role */
    json_t *declared; /* token objects with an "id", by rising id */
    json_t *added;    /* the result */
    json_t *known;    /* content -> its latest entry in `added` */
} Sources;

/* The table above writes ` for ", to stay readable. */
static json_t *parse_quoted(const char *quoted) {
    char *text = xstrdup(quoted);
    for (char *at = text; (at = strchr(at, '`'));) *at = '"';
    json_t *value = json_loads(text, 0, NULL);
    CHECK(value);
    free(text);
    return value;
}

/* A file that is absent reads as {}. A link that leads nowhere is not absent. */
static bool read_optional(json_t **object, const char *folder, const char *name, Error *error) {
    char *path = xasprintf("%s/%s", folder, name);
    struct stat status;
    *object = lstat(path, &status) == 0 ? json_read_file(path, error) : json_object();
    bool ok = *object && (json_is_object(*object) ||
                          error_set(error, "%s holds %s; expected an object", path, json_type_name(*object)));
    free(path);
    return ok;
}

/* AutoTokenizer's choice: the class that the files name, unless the model's type overrules it. */
static Class choose_class(const Sources *sources) {
    const char *type = json_member_text(sources->model_config, "model_type");
    const char *name = json_member_text(sources->config, "tokenizer_class");
    if (!*name) name = json_member_text(sources->model_config, "tokenizer_class");
    if (strncmp(type, "glm4", 4) == 0) return CLASS_PLAIN;
    if (strncmp(type, "qwen3_5", 7) == 0) return CLASS_QWEN3_5;
    if (strcmp(type, "qwen2") == 0 || (!*name && strncmp(type, "qwen3", 5) == 0)) return CLASS_QWEN2;
    if (!*name && strncmp(type, "cohere", 6) == 0) return CLASS_COHERE;
    for (Class each = CLASS_GPT2; each < COUNT_OF(classes); each++)
        if (strncmp(name, classes[each].name, strlen(classes[each].name)) == 0) return each;
    return CLASS_PLAIN;
}

static bool apply_class(const Sources *sources, json_t *root, Error *error) {
    json_t *parts = parse_quoted(classes[sources->class].parts);
    json_t *defaults = parse_quoted(classes[sources->class].defaults);
    json_object_update(root, parts);
    json_object_update_missing(sources->config, defaults);
    json_decref(parts);
    json_decref(defaults);
    json_t *pad = json_object_get(json_object_get(root, "padding"), "pad_token");
    if (pad && !json_object_get(sources->config, "pad_token"))
        json_object_set(sources->config, "pad_token", pad);

    if (json_is_true(json_object_get(sources->config, "split_special_tokens")))
        return error_set(error, "the option 'split_special_tokens' is not supported; expected false");
    if (sources->class == CLASS_PLAIN) return true;
    if (json_is_true(json_object_get(sources->config, "add_prefix_space")))
        return error_set(error, "the option 'add_prefix_space' is not supported; expected false");
    json_object_set_new(root, "decoder", parse_quoted("{`type`: `ByteLevel`}"));
    json_object_del(json_object_get(root, "model"), "ignore_merges");
    json_object_del(json_object_get(root, "model"), "unk_token");
    return true;
}

static json_t *new_token(const char *content, bool special) {
    return json_pack("{s:s, s:b, s:b}", "content", content, "special", special, "normalized", !special);
}

/* The files write a special token as its text or as an object. */
static json_t *new_special_token(const json_t *value, const char *key, Error *error) {
    if (json_is_string(value)) return new_token(json_string_value(value), true);
    if (!json_is_string(json_object_get(value, "content"))) {
        error_format(error, "%s holds %s; expected a token", key, json_type_name(value));
        return NULL;
    }
    json_t *token = json_deep_copy(value);
    json_object_set_new(token, "special", json_true());
    return token;
}

static bool name_token(Sources *sources, const char *role, const json_t *value, Error *error) {
    if (!value || json_is_null(value)) return true;
    json_t *token = new_special_token(value, role, error);
    if (token) json_object_set_new(sources->named, role, token);
    return token != NULL;
}

static bool collect_special_tokens(Sources *sources, Error *error) {
    json_t *config = sources->config, *value;
    const char *key;
    for (size_t i = 0; i < COUNT_OF(standard_roles); i++)
        if (!name_token(sources, standard_roles[i], json_object_get(config, standard_roles[i]), error))
            return false;
    json_object_foreach(config, key, value) {
        const char *suffix = strrchr(key, '_');
        bool is_token = json_is_string(value) || json_object_get(value, "content");
        if (suffix && strcmp(suffix, "_token") == 0 && is_token && !name_token(sources, key, value, error))
            return false;
    }

    json_t *extras = json_object_get(config, "extra_special_tokens");
    json_object_foreach(extras, key, value) {
        if (!name_token(sources, key, value, error)) return false;
    }
    if (!json_is_array(extras)) extras = json_object_get(config, "additional_special_tokens");
    for (size_t i = 0; i < json_array_size(extras); i++) {
        json_t *token = new_special_token(json_array_get(extras, i), "the list of special tokens", error);
        if (!token) return false;
        json_array_append_new(sources->extras, token);
    }
    return true;
}

/* The list of special tokens has an old and a new name. The new one wins, even when it is an empty object. */
static void merge_special_tokens_map(Sources *sources) {
    json_t *config = sources->config, *old = json_object_get(config, "additional_special_tokens");
    if (old && !json_object_get(config, "extra_special_tokens"))
        json_object_set(config, "extra_special_tokens", old);
    json_object_del(config, "additional_special_tokens");

    json_t *ours = json_object_get(config, "extra_special_tokens");
    if (json_array_extend(ours, json_object_get(sources->special_tokens_map, "extra_special_tokens")) == 0)
        json_object_del(sources->special_tokens_map, "extra_special_tokens");
    json_object_update(config, sources->special_tokens_map);
}

static bool is_named(const Sources *sources, const char *content) {
    const char *role;
    json_t *token;
    json_object_foreach(sources->named, role, token) {
        if (strcmp(json_member_text(token, "content"), content) == 0) return true;
    }
    return false;
}

static bool is_extra(const Sources *sources, const char *content) {
    for (size_t i = 0; i < json_array_size(sources->extras); i++)
        if (strcmp(json_member_text(json_array_get(sources->extras, i), "content"), content) == 0)
            return true;
    return false;
}

static json_int_t id_of(const json_t *token) { return json_integer_value(json_object_get(token, "id")); }

/* Takes `token`, and replaces an earlier one of the same id. Files are nearly sorted, so search from the end.
 */
static void declare(Sources *sources, json_t *token, json_int_t id) {
    json_object_set_new(token, "id", json_integer(id));
    size_t at = json_array_size(sources->declared);
    while (at && id_of(json_array_get(sources->declared, at - 1)) > id) at--;
    if (at && id_of(json_array_get(sources->declared, at - 1)) == id)
        json_array_set_new(sources->declared, at - 1, token);
    else
        json_array_insert_new(sources->declared, at, token);
}

static void collect_declared(Sources *sources, const json_t *in_file) {
    const char *key;
    json_t *value, *decoder = json_object_get(sources->config, "added_tokens_decoder");
    json_object_foreach(decoder, key, value) declare(sources, json_deep_copy(value), strtoll(key, NULL, 10));
    if (decoder) return;
    json_object_foreach(sources->legacy_added, key, value) {
        declare(sources, new_token(key, is_named(sources, key) || is_extra(sources, key)),
                json_integer_value(value));
    }
    for (size_t i = 0; i < json_array_size(in_file); i++)
        declare(sources, json_deep_copy(json_array_get(in_file, i)), id_of(json_array_get(in_file, i)));
}

/* Takes `token`. */
static void add(Sources *sources, json_t *token) {
    json_object_set(sources->known, json_member_text(token, "content"), token);
    json_array_append_new(sources->added, token);
}

static void add_special(Sources *sources, json_t *token, bool has_role) {
    const char *content = json_member_text(token, "content");
    const json_t *known = json_object_get(sources->known, content);
    if (sources->class == CLASS_QWEN2) {
        add(sources, new_token(content, true));
    } else if (!known) {
        add(sources, json_incref(token));
    } else if (sources->class == CLASS_COHERE) {
        json_t *again = json_deep_copy(has_role ? known : token);
        json_object_set_new(again, "special", json_true());
        add(sources, again);
    }
}

static void order_added_tokens(Sources *sources, const json_t *in_file) {
    for (size_t i = 0; sources->class == CLASS_PLAIN && i < json_array_size(in_file); i++)
        add(sources, json_incref(json_array_get(in_file, i)));
    for (size_t i = 0; i < json_array_size(sources->declared); i++) {
        json_t *token = json_array_get(sources->declared, i);
        if (is_named(sources, json_member_text(token, "content")))
            json_object_set_new(token, "special", json_true());
        add(sources, json_incref(token));
    }
    const char *role;
    json_t *token;
    json_object_foreach(sources->named, role, token) add_special(sources, token, true);
    for (size_t i = 0; i < json_array_size(sources->extras); i++)
        add_special(sources, json_array_get(sources->extras, i), false);
}

static bool apply(Sources *sources, json_t *root, const char *folder, Error *error) {
    if (!read_optional(&sources->model_config, folder, "config.json", error) ||
        !read_optional(&sources->config, folder, "tokenizer_config.json", error))
        return false;
    /* added_tokens_decoder replaced these two files. */
    if (!json_object_get(sources->config, "added_tokens_decoder") &&
        (!read_optional(&sources->special_tokens_map, folder, "special_tokens_map.json", error) ||
         !read_optional(&sources->legacy_added, folder, "added_tokens.json", error)))
        return false;
    sources->class = choose_class(sources);
    merge_special_tokens_map(sources);
    if (!apply_class(sources, root, error) || !collect_special_tokens(sources, error))
        return error_wrap(error, "%s/tokenizer_config.json", folder);

    const json_t *in_file = json_object_get(root, "added_tokens");
    collect_declared(sources, in_file);
    order_added_tokens(sources, in_file);
    json_object_set(root, "added_tokens", sources->added);

    json_t *contents = json_object(), *token;
    const char *role;
    json_object_foreach(sources->named, role, token) {
        json_object_set(contents, role, json_object_get(token, "content"));
    }
    json_object_set_new(root, "named_tokens", contents);
    return true;
}

bool tokenizer_config_apply(json_t *root, const char *folder, Error *error) {
    Sources sources = {.named = json_object(),
                       .extras = json_array(),
                       .declared = json_array(),
                       .added = json_array(),
                       .known = json_object()};
    bool ok = apply(&sources, root, folder, error);
    json_decref(sources.model_config);
    json_decref(sources.config);
    json_decref(sources.special_tokens_map);
    json_decref(sources.legacy_added);
    json_decref(sources.named);
    json_decref(sources.extras);
    json_decref(sources.declared);
    json_decref(sources.added);
    json_decref(sources.known);
    return ok;
}
