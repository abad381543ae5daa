#include "text/folder.h"

#include "support/temp_folder.h"

json_t *recorded_read(void) {
    Error error;
    json_t *recorded = json_read_file("tests/unit/text/recorded.json", &error);
    if (!recorded) fail_msg("%s", error.message);
    return recorded;
}

json_t *recorded_files(const json_t *recorded, size_t index) {
    json_t *files = json_deep_copy(json_object_get(json_array_get(recorded, index), "files"));
    json_object_update_missing(json_object_get(json_object_get(files, "tokenizer.json"), "model"),
                               json_object_get(json_array_get(recorded, 0), "model"));
    return files;
}

Tokenizer *open_files(json_t *files, Error *error) {
    char *folder = temp_folder_new();
    const char *name;
    json_t *content;
    json_object_foreach(files, name, content) {
        if (json_is_string(content)) {
            write_file(folder, name, json_string_value(content), json_string_length(content));
        } else {
            char *text = json_dumps(content, 0);
            write_text(folder, name, text);
            free(text);
        }
    }
    Tokenizer *tokenizer = tokenizer_open(folder, error);
    temp_folder_remove(folder);
    return tokenizer;
}

Tokenizer *open_good(json_t *files) {
    Error error;
    Tokenizer *tokenizer = open_files(files, &error);
    if (!tokenizer) fail_msg("%s", error.message);
    json_decref(files);
    return tokenizer;
}
