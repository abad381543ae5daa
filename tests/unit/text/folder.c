#include "text/folder.h"

#include <stdio.h>
#include <unistd.h>

#include "base/memory.h"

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
    char folder[] = P_tmpdir "/nibble-text-XXXXXX", path[256];
    CHECK(mkdtemp(folder));
    const char *name;
    json_t *content;
    json_object_foreach(files, name, content) {
        snprintf(path, sizeof path, "%s/%s", folder, name);
        FILE *file = fopen(path, "w");
        CHECK(file);
        if (json_is_string(content))
            fwrite(json_string_value(content), 1, json_string_length(content), file);
        else
            json_dumpf(content, file, 0);
        CHECK(fclose(file) == 0);
    }
    Tokenizer *tokenizer = tokenizer_open(folder, error);
    json_object_foreach(files, name, content) {
        snprintf(path, sizeof path, "%s/%s", folder, name);
        unlink(path);
    }
    rmdir(folder);
    return tokenizer;
}
