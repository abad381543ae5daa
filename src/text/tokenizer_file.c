#include "text/tokenizer_file.h"

#include <string.h>

#include "base/memory.h"

typedef struct {
    const char *start, *at, *end; /* a NUL lies at `end` */
    TokenizerFile *file;
    Vocabulary *vocabulary;
    Buffer spelling;
    Error *error;
} Reader;

/* Reads one element of an array, or one member of an object. */
typedef bool ReadItem(Reader *reader);

static bool expected(Reader *reader, const char *what) {
    if (reader->at == reader->end)
        return error_set(reader->error, "the file ends where %s should follow; download it again", what);
    return error_set(reader->error, "expected %s at byte %td; download the file again", what,
                     reader->at - reader->start);
}

static char peek(Reader *reader) {
    while (json_is_space(*reader->at)) reader->at++;
    return *reader->at;
}

static bool take(Reader *reader, char symbol) {
    if (peek(reader) != symbol) return false;
    reader->at++;
    return true;
}

static bool require(Reader *reader, char symbol) {
    return take(reader, symbol) || expected(reader, (char[]){'\'', symbol, '\'', 0});
}

static bool read_items(Reader *reader, char open, char close, ReadItem *read_item) {
    if (!require(reader, open)) return false;
    if (take(reader, close)) return true;
    do {
        if (!read_item(reader)) return false;
    } while (take(reader, ','));
    return require(reader, close);
}

static json_t *read_value(Reader *reader) {
    json_error_t where;
    json_t *value = json_loadb(reader->at, reader->end - reader->at,
                               JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, &where);
    reader->at += MIN(MAX(where.position, 0), reader->end - reader->at);
    if (!value) expected(reader, "valid JSON");
    return value;
}

/* Appends a string's content. Few have escapes, and those are left to jansson. */
static bool read_string(Reader *reader, Buffer *out) {
    if (peek(reader) != '"') return expected(reader, "a string");
    const char *first = reader->at + 1, *last = first;
    while (*last != '"' && *last != '\\' && (uint8_t)*last >= ' ') last++;
    if (*last == '"') {
        buffer_append(out, first, last - first);
        reader->at = last + 1;
        return true;
    }
    json_t *string = read_value(reader);
    if (!string) return false;
    buffer_append(out, json_string_value(string), json_string_length(string));
    json_decref(string);
    return true;
}

static bool read_key(Reader *reader) {
    buffer_truncate(&reader->spelling, 0);
    return read_string(reader, &reader->spelling) && require(reader, ':');
}

static bool read_token(Reader *reader) {
    if (!read_key(reader)) return false;
    if (peek(reader) < '0' || *reader->at > '9') return expected(reader, "a token id");
    char *end;
    long long id = strtoll(reader->at, &end, 10);
    reader->at = end;
    return vocabulary_set(reader->vocabulary, id, reader->spelling.data, reader->spelling.size) ||
           error_set(reader->error, "model.vocab gives '%s' the id %lld, which is taken or above %d",
                     reader->spelling.data, id, MAX_TOKEN_ID);
}

/* Either ["left", "right"] or "left right". */
static bool read_merge(Reader *reader) {
    Buffer *merges = &reader->file->merges;
    size_t start = merges->size;
    if (take(reader, '[')) {
        if (!read_string(reader, merges) || !require(reader, ',')) return false;
        buffer_putc(merges, ' ');
        if (!read_string(reader, merges) || !require(reader, ']')) return false;
    } else if (!read_string(reader, merges)) {
        return false;
    }
    char *pair = merges->data + start, *space = strchr(pair, ' ');
    if (!space || strchr(space + 1, ' ') || strlen(pair) != merges->size - start)
        return error_set(reader->error, "model.merges[%zu] is '%s'; expected two byte-level tokens",
                         reader->file->merge_count, pair);
    *space = 0;
    buffer_putc(merges, 0);
    reader->file->merge_count++;
    return true;
}

static bool keep_value(Reader *reader, json_t *object) {
    json_t *value = read_value(reader);
    if (value) json_object_set_new(object, reader->spelling.data, value);
    return value != NULL;
}

static bool read_model_member(Reader *reader) {
    if (!read_key(reader)) return false;
    const char *key = reader->spelling.data;
    /* Other kinds of model have a list here. They are refused later, by name. */
    if (strcmp(key, "vocab") == 0 && peek(reader) == '{') return read_items(reader, '{', '}', read_token);
    if (strcmp(key, "merges") == 0) return read_items(reader, '[', ']', read_merge);
    return keep_value(reader, json_object_get(reader->file->root, "model"));
}

static bool read_root_member(Reader *reader) {
    if (!read_key(reader)) return false;
    if (strcmp(reader->spelling.data, "model") == 0) return read_items(reader, '{', '}', read_model_member);
    return keep_value(reader, reader->file->root);
}

bool tokenizer_file_read(TokenizerFile *file, const char *path, Vocabulary *vocabulary, Error *error) {
    Buffer source = {0};
    bool ok = json_read_source(&source, path, error);
    if (ok) {
        const char *text = buffer_text(&source);
        Reader reader = {text, text, text + source.size, file, vocabulary, .error = error};
        file->root = json_pack("{s:{}}", "model");
        ok = read_items(&reader, '{', '}', read_root_member);
        peek(&reader);
        ok = ok && (reader.at == reader.end || expected(&reader, "the end of the file"));
        if (!ok) error_prepend(error, "%s", path);
        buffer_free(&reader.spelling);
    }
    buffer_free(&source);
    return ok;
}

void tokenizer_file_free(TokenizerFile *file) {
    json_decref(file->root);
    buffer_free(&file->merges);
}
