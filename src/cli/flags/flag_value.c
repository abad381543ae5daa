/* From the text of one value to JSON of the flag's type. */
#include <errno.h>
#include <math.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "base/words.h"
#include "cli/flags/flag_table.h"

enum { DEEPEST_KEY = 32 };

/* "7", "-1", "25.6k" (powers of 1000) or "4G" (powers of 1024). The result must be whole. */
static bool read_size(const char *text, int64_t *size) {
    static const char suffixes[] = "kKmMgGtT";
    size_t digits = strspn(text, "+-.0123456789");
    char *end;
    errno = 0;
    if (text[digits] == '\0') {
        *size = strtoll(text, &end, 10);
        return digits > 0 && *end == '\0' && errno == 0;
    }
    const char *suffix = strchr(suffixes, text[digits]);
    if (digits == 0 || !suffix || text[digits + 1] != '\0') return false;
    int index = (int)(suffix - suffixes), power = index / 2 + 1;
    double value = strtod(text, &end) * pow(index % 2 ? 1024 : 1000, power);
    if (end != text + digits || fabs(value) > 0x1p53 || fabs(value - round(value)) > 1e-15 * fabs(value))
        return false;
    *size = llround(value);
    return true;
}

static bool in_range(const Flag *flag, double value) {
    return flag->max == 0 || (value >= flag->min && value <= flag->max);
}

static json_t *refuse_number(const Flag *flag, const char *kind, const char *text, Error *error) {
    char range[80] = "";
    if (flag->max != 0) snprintf(range, sizeof range, " from %.15g to %.15g", flag->min, flag->max);
    error_format(error, "--%s takes %s%s%s%s, not '%s'", flag->name, kind, range, flag->choices ? " or " : "",
                 flag->choices ? flag->choices : "", text);
    return NULL;
}

static json_t *read_int(const Flag *flag, const char *text, Error *error) {
    int64_t value;
    if (flag->choices && (is_listed(flag->choices, "|", text) || strcmp(text, "-1") == 0))
        return json_integer(-1);
    if (read_size(text, &value) && in_range(flag, (double)value)) return json_integer(value);
    return refuse_number(flag, "a whole number", text, error);
}

static json_t *read_ints(const Flag *flag, const char *text, Error *error) {
    json_t *list = json_array();
    char *copy = xstrdup(text), *rest = copy;
    while (list && rest) {
        if (json_array_append_new(list, read_int(flag, strsep(&rest, ","), error)) == 0) continue;
        json_decref(list);
        list = NULL;
    }
    free(copy);
    return list;
}

static json_t *read_real(const Flag *flag, const char *text, Error *error) {
    if (flag->choices && is_listed(flag->choices, "|", text)) return json_real(-1);
    char *end;
    double value = strtod(text, &end);
    if (end != text && *end == '\0' && isfinite(value) && in_range(flag, value)) return json_real(value);
    return refuse_number(flag, "a number", text, error);
}

static json_t *read_bool(const Flag *flag, const char *text, Error *error) {
    static const char *const words[] = {"false", "true", "no", "yes", "off", "on"};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (strcasecmp(text, words[i]) == 0) return json_boolean(i % 2);
    error_format(error, "--%s takes true, false or no value, not '%s'", flag->name, text);
    return NULL;
}

static json_t *read_text(const Flag *flag, const char *text, Error *error) {
    if (flag->choices && !is_listed(flag->choices, "|", text)) {
        error_format(error, "--%s takes %s, not '%s'", flag->name, flag->choices, text);
        return NULL;
    }
    /* No shell has expanded it in a file, or after an equals sign. */
    const char *home = strncmp(text, "~/", 2) == 0 ? getenv("HOME") : NULL;
    char *whole = home ? xasprintf("%s%s", home, text + 1) : xstrdup(text);
    json_t *value = json_string_nocheck(whole); /* a path need not be UTF-8 */
    free(whole);
    return value;
}

static json_t *read_object(const Flag *flag, const char *text, Error *error) {
    json_error_t why;
    json_t *value = json_loads(text, JSON_DECODE_ANY, &why);
    if (json_is_object(value)) return value;
    error_format(error, "--%s takes a JSON object, as in '{\"key\": 1}' or --%s.key 1, not '%.200s'%s%s",
                 flag->name, flag->name, text, value ? "" : ": ", value ? "" : why.text);
    json_decref(value);
    return NULL;
}

json_t *flag_read(const Flag *flag, const char *text, Error *error) {
    switch (flag->type) {
    case FLAG_BOOL: return read_bool(flag, text, error);
    case FLAG_INT: return read_int(flag, text, error);
    case FLAG_REAL: return read_real(flag, text, error);
    case FLAG_TEXT: return read_text(flag, text, error);
    case FLAG_TEXTS: return json_pack("[o]", json_string_nocheck(text));
    case FLAG_INTS: return read_ints(flag, text, error);
    case FLAG_JSON: break;
    }
    return read_object(flag, text, error);
}

/* JSON, else a size, else a string. NULL if the text is not UTF-8. */
static json_t *read_any(const char *text) {
    json_t *value = json_loads(text, JSON_DECODE_ANY, NULL);
    int64_t size;
    if (value) return value;
    return read_size(text, &size) ? json_integer(size) : json_string(text);
}

static json_t *child_of(json_t *object, const char *name, bool list) {
    json_t *child = json_object_get(object, name);
    if (list ? json_is_array(child) : json_is_object(child)) return child;
    child = list ? json_array() : json_object();
    return json_object_set_new(object, name, child) == 0 ? child : NULL;
}

static bool append_items(json_t *list, const char *text) {
    char *copy = xstrdup(text), *rest = copy;
    bool ok = true;
    while (ok && rest) ok = json_array_append_new(list, read_any(strsep(&rest, ","))) == 0;
    free(copy);
    return ok;
}

bool flag_set_key(json_t *object, const char *key, const char *text, Error *error) {
    char *copy = xstrdup(key), *rest = copy, *name = strsep(&rest, ".");
    for (int depth = 1; rest && *name && depth < DEEPEST_KEY; depth++) {
        object = child_of(object, name, false);
        name = strsep(&rest, ".");
    }
    size_t size = strlen(name);
    bool append = size > 0 && name[size - 1] == '+';
    if (append) name[size - 1] = '\0';
    bool ok = object && !rest && *name &&
              (append ? append_items(child_of(object, name, true), text)
                      : json_object_set_new(object, name, read_any(text)) == 0);
    free(copy);
    return ok || error_set(error, "cannot set '%s': expected up to %d names joined by dots, and UTF-8 text",
                           key, DEEPEST_KEY);
}
