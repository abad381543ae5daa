#include "cli/flags/config_file.h"

#include <string.h>
#include <strings.h>
#include <yaml.h>

#include "base/buffer.h"

/* Aliases can form cycles or multiply without end, so nodes are counted as they are visited. */
enum { MOST_NODES = 4096 };

typedef struct {
    yaml_document_t document;
    int visited;
    Error *error;
} Reader;

static json_t *refuse(Reader *reader, const yaml_node_t *node, const char *why) {
    error_format(reader->error, "line %zu: %s", node->start_mark.line + 1, why);
    return NULL;
}

static json_t *read_scalar(Reader *reader, const yaml_node_t *node, bool typed) {
    const char *text = (const char *)node->data.scalar.value;
    if (strlen(text) != node->data.scalar.length) return refuse(reader, node, "a value holds a NUL");
    if (node->data.scalar.style != YAML_PLAIN_SCALAR_STYLE) return json_string(text);
    if (!*text || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0) return json_null();
    if (!typed) return json_string(text);
    if (strcasecmp(text, "true") == 0 || strcasecmp(text, "yes") == 0 || strcasecmp(text, "on") == 0)
        return json_true();
    if (strcasecmp(text, "false") == 0 || strcasecmp(text, "no") == 0 || strcasecmp(text, "off") == 0)
        return json_false();
    json_t *number = json_loads(text, JSON_DECODE_ANY, NULL);
    return number ? number : json_string(text);
}

/* `mappings` counts those around the node: 1 for a flag's own value. */
static json_t *read_node(Reader *reader, const yaml_node_t *node, int mappings) {
    yaml_document_t *document = &reader->document;
    if (++reader->visited > MOST_NODES) return refuse(reader, node, "more than 4096 values");
    if (node->type == YAML_SCALAR_NODE) return read_scalar(reader, node, mappings > 1);

    bool ok = true, list = node->type == YAML_SEQUENCE_NODE;
    json_t *result = list ? json_array() : json_object();
    if (list) {
        const yaml_node_item_t *item = node->data.sequence.items.start;
        for (; ok && item < node->data.sequence.items.top; item++)
            ok = !json_array_append_new(result,
                                        read_node(reader, yaml_document_get_node(document, *item), mappings));
    } else {
        const yaml_node_pair_t *pair = node->data.mapping.pairs.start;
        for (; ok && pair < node->data.mapping.pairs.top; pair++) {
            const yaml_node_t *key = yaml_document_get_node(document, pair->key);
            json_t *value =
                key->type == YAML_SCALAR_NODE
                    ? read_node(reader, yaml_document_get_node(document, pair->value), mappings + 1)
                    : refuse(reader, key, "a key must be a name");
            ok = value != NULL;
            if (ok) json_object_set_new_nocheck(result, (const char *)key->data.scalar.value, value);
        }
    }
    if (ok) return result;
    json_decref(result);
    return NULL;
}

/* libyaml's words for the commonest faults do not say what to change. */
static void explain_fault(const yaml_parser_t *parser, const Buffer *text, Error *error) {
    const char *problem = parser->problem ? parser->problem : "out of memory", *hint = "";
    if (parser->error == YAML_READER_ERROR) {
        error_format(error, "byte %zu: %s; save the file as UTF-8", parser->problem_offset + 1, problem);
        return;
    }
    if (strstr(problem, "escape") || strstr(problem, "hexdecimal"))
        hint = "; a path with backslashes needs single quotes";
    else if (memmem(text->data, text->size, "\n\t", 2))
        hint = "; indent with spaces, not tabs";
    else if (memmem(text->data, text->size, "\xC2\xA0", 2))
        hint = "; the file has no-break spaces, as from a web page, so type those again";
    error_format(error, "line %zu: not YAML: %s%s", parser->problem_mark.line + 1, problem, hint);
}

/* NULL for a fault, and an empty object past the last document. */
static json_t *read_document(yaml_parser_t *parser, const Buffer *text, Error *error) {
    Reader reader = {.error = error};
    if (!yaml_parser_load(parser, &reader.document)) {
        explain_fault(parser, text, error);
        return NULL;
    }
    const yaml_node_t *root = yaml_document_get_root_node(&reader.document);
    json_t *result = !root || (root->type == YAML_SCALAR_NODE && !root->data.scalar.length) ? json_object()
                     : root->type == YAML_MAPPING_NODE
                         ? read_node(&reader, root, 0)
                         : refuse(&reader, root, "expected lines such as 'port: 8000'");
    yaml_document_delete(&reader.document);
    return result;
}

json_t *config_file_read(const char *path, Error *error) {
    Buffer text = {0};
    if (!buffer_read_file(&text, path, error)) {
        buffer_free(&text);
        return NULL;
    }
    yaml_parser_t parser;
    CHECK(yaml_parser_initialize(&parser));
    yaml_parser_set_input_string(&parser, (const unsigned char *)buffer_text(&text), text.size);

    json_t *result = read_document(&parser, &text, error),
           *more = result ? read_document(&parser, &text, error) : NULL;
    if (json_object_size(more)) error_format(error, "a line of '---' starts a second document; remove it");
    if (!more || json_object_size(more)) json_decref(result), result = NULL;
    json_decref(more);
    if (!result) error_prepend(error, "%s", path);
    yaml_parser_delete(&parser);
    buffer_free(&text);
    return result;
}
