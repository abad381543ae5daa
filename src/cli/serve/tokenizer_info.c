#include "cli/serve/tokenizer_info.h"

#include <unistd.h>

#include "base/memory.h"
#include "chat/template_files.h"

json_t *tokenizer_info_read(const Tokenizer *tokenizer, const char *folder, const char *template_override,
                            Error *error) {
    char *path = xasprintf("%s/tokenizer_config.json", folder);
    json_t *info = access(path, F_OK) == 0 ? json_read_file(path, error) : json_object();
    free(path);
    json_t *templates = info ? template_files_read(folder, template_override, error) : NULL;
    if (!templates) {
        json_decref(info);
        return NULL;
    }
    json_t *text = json_object_get(json_object_get(templates, "default"), "text");
    json_object_set(info, "chat_template", text ? text : json_null());
    json_decref(templates);

    size_t count;
    const NamedToken *tokens = tokenizer_named_tokens(tokenizer, &count);
    for (size_t i = 0; i < count; i++) json_object_set_new(info, tokens[i].role, json_string(tokens[i].text));
    return info;
}
