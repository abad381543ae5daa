#include "chat/template_files.h"

#include <dirent.h>
#include <string.h>
#include <sys/stat.h>

#include "base/memory.h"

/* A link that leads nowhere exists, so that reading it reports the fault. */
static bool exists(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0;
}

/* Paths and flags need not be UTF-8; the compiler checks the text. */
static void add(json_t *found, const char *name, const char *text, size_t size, const char *origin) {
    json_object_set_new_nocheck(found, name,
                                json_pack("{so so}", "text", json_stringn_nocheck(text, size), "origin",
                                          json_string_nocheck(origin)));
}

static bool add_file(json_t *found, const char *name, const char *path, Error *error) {
    Buffer text = {0};
    bool ok = json_read_source(&text, path, error);
    if (ok && text.size == 0)
        ok =
            error_set(error, "%s is empty; download it again, or name a template with --chat-template", path);
    if (ok) add(found, name, text.data, text.size, path);
    buffer_free(&text);
    return ok;
}

static bool add_folder(json_t *found, const char *folder, Error *error) {
    DIR *listing = opendir(folder);
    if (!listing) return true;
    bool ok = true;
    for (struct dirent *entry; ok && (entry = readdir(listing));) {
        const char *suffix = strrchr(entry->d_name, '.');
        if (!suffix || *entry->d_name == '.' || strcmp(suffix, ".jinja") != 0) continue;
        char *name = xasprintf("%.*s", (int)(suffix - entry->d_name), entry->d_name);
        char *path = xasprintf("%s/%s", folder, entry->d_name);
        ok = add_file(found, name, path, error);
        free(name);
        free(path);
    }
    closedir(listing);
    return ok;
}

static bool add_field(json_t *found, const char *name, const json_t *text, const char *path, Error *error) {
    if (!name || !json_is_string(text))
        return error_set(error, "%s: chat_template must be a string, or a list of {\"name\", \"template\"}",
                         path);
    add(found, name, json_string_value(text), json_string_length(text), path);
    return true;
}

static bool add_config(json_t *found, const char *path, Error *error) {
    json_t *config = json_read_file(path, error), *field = json_object_get(config, "chat_template"), *item;
    bool ok = config != NULL;
    const char *name;
    size_t i;
    json_array_foreach(field, i, item) {
        name = json_string_value(json_object_get(item, "name"));
        ok = ok && add_field(found, name, json_object_get(item, "template"), path, error);
    }
    json_object_foreach(field, name, item) ok = ok && add_field(found, name, item, path, error);
    if (field && !json_is_array(field) && !json_is_object(field) && !json_is_null(field))
        ok = add_field(found, "default", field, path, error);
    json_decref(config);
    return ok;
}

static bool add_checkpoint(json_t *found, const char *folder, Error *error) {
    char *file = xasprintf("%s/chat_template.jinja", folder);
    char *more = xasprintf("%s/additional_chat_templates", folder);
    bool ok = (!exists(file) || add_file(found, "default", file, error)) && add_folder(found, more, error);
    free(file);
    free(more);
    static const char *const configs[] = {"tokenizer_config.json", "chat_template.json"};
    for (size_t i = 0; ok && json_object_size(found) == 0 && i < COUNT_OF(configs); i++) {
        char *path = xasprintf("%s/%s", folder, configs[i]);
        ok = !exists(path) || add_config(found, path, error);
        free(path);
    }
    return ok;
}

static bool choose_by_name(json_t *found, const char *name, Error *error) {
    json_t *chosen = json_incref(json_object_get(found, name));
    if (!chosen)
        return error_set(error,
                         "--chat-template: '%s' is not a file, the text of a template, or the name of one in "
                         "the checkpoint; check the path",
                         name);
    json_object_clear(found);
    json_object_set_new(found, "default", chosen);
    return true;
}

json_t *template_files_read(const char *folder, const char *override, Error *error) {
    json_t *found = json_object();
    bool ok = true;
    if (override && exists(override))
        ok = add_file(found, "default", override, error);
    else if (override && strpbrk(override, "{}\n"))
        add(found, "default", override, strlen(override), "--chat-template");
    else
        ok = (!folder || add_checkpoint(found, folder, error)) &&
             (!override || choose_by_name(found, override, error));
    if (ok) return found;
    json_decref(found);
    return NULL;
}
