#include "server/models.h"

#include <time.h>

#include "server/request.h"

static void write_entry(const ServerOptions *server, const char *name, JsonWriter *json) {
    time_t now = time(NULL);
    struct tm parts;
    char date[32];
    strftime(date, sizeof date, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&now, &parts));

    json_begin_object(json, NULL);
    json_write_string(json, "id", name);
    json_write_string(json, "object", "model");
    json_write_int(json, "created", now);
    json_write_string(json, "owned_by", "vllm"); /* clients choose their dialect by it */
    json_write_string(json, "root", server->model);
    json_write_null(json, "parent");
    json_write_int(json, "max_model_len", server->max_len);
    json_begin_array(json, "permission");
    json_end_array(json);

    json_write_string(json, "type", "model");
    json_write_string(json, "display_name", name);
    json_write_string(json, "created_at", date);
    json_write_string(json, "lifecycle", "active");
    json_write_int(json, "max_input_tokens", server->max_len);
    json_end_object(json);
}

void models_write_list(const ServerOptions *server, JsonWriter *json) {
    json_begin_object(json, NULL);
    json_write_string(json, "object", "list");
    json_begin_array(json, "data");
    for (int i = 0; i < server->name_count; i++) write_entry(server, server->names[i], json);
    json_end_array(json);
    json_write_bool(json, "has_more", false);
    json_write_string(json, "first_id", server->names[0]);
    json_write_string(json, "last_id", server->names[server->name_count - 1]);
    json_end_object(json);
}

bool models_write_one(const ServerOptions *server, const char *name, JsonWriter *json, Refusal *refusal) {
    Fields fields = {.object = json_pack("{so}", "model", json_string_nocheck(name)), .refusal = refusal};
    bool served = request_check_model(server, &fields);
    json_decref(fields.object);
    if (served) write_entry(server, *name ? name : server->names[0], json);
    return served;
}
