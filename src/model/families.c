#include "model/families.h"

#define FAMILY_ADDRESS(name) &name,
static const Family *const FAMILIES[] = {FAMILY_TABLE(FAMILY_ADDRESS)};
enum { FAMILY_COUNT = sizeof FAMILIES / sizeof(const Family *) };

const Family *family_find(Config config) {
    if (!config_find(config, "model_type"))
        config_fail(config, "\"model_type\" is missing; use a checkpoint in the layout of transformers");
    const char *names[FAMILY_COUNT + 1] = {0};
    for (int i = 0; i < FAMILY_COUNT; i++) names[i] = FAMILIES[i]->model_type;
    return FAMILIES[config_choice(config, "model_type", names)];
}

bool family_check_mtp(const Family *family, Error *error) {
    if (family->mtp) return true;
    Buffer able = {0};
    for (int i = 0; i < FAMILY_COUNT; i++)
        if (FAMILIES[i]->mtp) buffer_printf(&able, "%s%s", able.size ? " or " : "", FAMILIES[i]->model_type);
    error_format(error, "the method mtp needs a model of type %s, but this is %s; use the method ngram",
                 buffer_text(&able), family->model_type);
    buffer_free(&able);
    return false;
}
