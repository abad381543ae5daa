#include "cli/flags/flags.h"

#include <ctype.h>
#include <string.h>

#include "base/buffer.h"
#include "base/log.h"
#include "base/memory.h"
#include "cli/flags/config_file.h"
#include "cli/flags/flag_table.h"

struct Flags {
    Command command;
    json_t *given;    /* by name */
    json_t *defaults; /* by name, for every flag of the command; null where there is none */
};

/* What one source sets: the command line or the file. */
typedef struct {
    Command command;
    json_t *whole;  /* by name */
    json_t *dotted; /* by name; replaces the whole object, in whichever order they came */
    Error *error;
} Source;

typedef struct {
    const Flag *flag;
    bool negated;
    const char *key; /* after the first dot, or NULL */
} Target;

static bool is_list(const Flag *flag) { return flag->type == FLAG_TEXTS || flag->type == FLAG_INTS; }

/* A negative number is a value, and so is a phrase, such as a template, that happens to start with a dash. */
static bool looks_like_flag(const char *arg) {
    return arg[0] == '-' && (arg[1] == '-' || isalpha((unsigned char)arg[1])) &&
           arg[strcspn(arg, "= ")] != ' ';
}

/* Cuts `spelling` at its first dot. */
static bool find_target(Source *source, char *spelling, Target *target) {
    char *key = spelling;
    strsep(&key, ".");
    for (char *at = spelling; *at; at++)
        if (*at == '_') *at = '-';
    *target = (Target){.key = key};
    target->flag = flag_find(source->command, spelling, &target->negated, source->error);
    return target->flag != NULL;
}

static bool has_no_effect(const Flag *wanted) {
    FOR_EACH_FLAG(COMMAND_SERVE | COMMAND_BENCH, group, flag) {
        if (flag == wanted) return group->status == FLAG_NO_EFFECT;
    }
    return false;
}

static bool set_key(Source *source, const Target *target, const char *text) {
    const char *name = target->flag->name;
    if (target->flag->type != FLAG_JSON && !has_no_effect(target->flag))
        return error_set(source->error, "--%s takes no dotted keys", name);
    if (!json_object_get(source->dotted, name)) json_object_set_new(source->dotted, name, json_object());
    return flag_set_key(json_object_get(source->dotted, name), target->key, text, source->error) ||
           error_wrap(source->error, "--%s", name);
}

/* `count` is 1 unless the flag takes a list. */
static bool set_flag(Source *source, const Target *target, const char *const *texts, int count) {
    const Flag *flag = target->flag;
    if (target->key) return set_key(source, target, texts[0]);
    json_t *value = flag_read(flag, texts[0], source->error);
    for (int i = 1; value && i < count; i++) {
        json_t *more = flag_read(flag, texts[i], source->error);
        if (json_array_extend(value, more) != 0) {
            json_decref(value);
            value = NULL;
        }
        json_decref(more);
    }
    if (!value) return false;
    if (target->negated) value = json_boolean(json_is_false(value));
    if (json_object_get(source->whole, flag->name))
        log_warning("--%s is given more than once; the last one wins", flag->name);
    json_object_set_new(source->whole, flag->name, value);
    return true;
}

/* Returns how many of `args` it took, the flag included; 0 on failure. */
static int take_flag(Source *source, int count, const char *const *args) {
    bool level = args[0][1] == 'O' && isdigit((unsigned char)args[0][2]); /* -O3 has no separator */
    size_t size = level ? 2 : strcspn(args[0], "=");
    const char *joined = level ? args[0] + 2 : args[0][size] ? args[0] + size + 1 : NULL;
    char *spelling = xasprintf("%.*s", (int)size, args[0]);
    Target target;
    int values = 0;
    bool ok = find_target(source, spelling, &target);
    if (ok && !joined && target.flag->type == FLAG_BOOL) joined = "true";
    if (ok && joined) {
        ok = set_flag(source, &target, &joined, 1);
    } else if (ok) {
        int most = is_list(target.flag) ? count - 1 : MIN(1, count - 1);
        while (values < most && !looks_like_flag(args[1 + values])) values++;
        ok = values ? set_flag(source, &target, args + 1, values)
                    : error_set(source->error, "--%s needs a value", target.flag->name);
    }
    free(spelling);
    return ok ? 1 + values : 0;
}

/* The return would become part of a name, unseen. A value of several lines, such as a template, may have one.
 */
static bool check_line_ends(int count, const char *const *args, Error *error) {
    for (int i = 0; i < count; i++)
        if (*args[i] && args[i][strlen(args[i]) - 1] == '\r' && !strchr(args[i], '\n'))
            return error_set(error, "an argument ends in a carriage return; save the script with Unix line "
                                    "ends, as dos2unix does");
    return true;
}

static bool take_args(Source *source, int count, const char *const *args) {
    const char *model = NULL;
    for (int at = 0, taken = 1; at < count; at += taken) {
        taken = looks_like_flag(args[at]) ? take_flag(source, count - at, args + at) : 1;
        if (taken == 0) return false;
        if (looks_like_flag(args[at])) continue;
        if (model)
            return error_set(source->error, "unexpected argument '%s' after the model '%s'", args[at], model);
        model = args[at];
    }
    if (json_object_get(source->whole, "model")) {
        if (model) return error_set(source->error, "the model is given twice: as '%s' and by --model", model);
        if (source->command != COMMAND_BENCH_SERVE)
            log_warning("--model is deprecated: give the model as the first argument");
    }
    if (model) json_object_set_new(source->whole, "model", json_string_nocheck(model));
    return true;
}

/* A mapping, or a list where the flag takes none, stands for its JSON text. */
static bool take_entry(Source *source, const Target *target, const json_t *value) {
    const Flag *flag = target->flag;
    if (strcmp(flag->name, "config") == 0) return error_set(source->error, "one file cannot name another");
    bool spread = json_is_array(value) && is_list(flag);
    if (!spread && !json_is_string(value) && flag->type != FLAG_JSON && !has_no_effect(flag))
        return error_set(source->error, "--%s takes %s", flag->name, is_list(flag) ? "a list" : "one value");

    size_t count = spread ? json_array_size(value) : 1;
    char *dumped = spread || json_is_string(value) ? NULL : json_dumps(value, 0);
    const char **texts = xcalloc(count + 1, sizeof *texts);
    bool ok = count > 0;
    for (size_t i = 0; ok && i < count; i++) {
        texts[i] = dumped ? dumped : json_string_value(spread ? json_array_get(value, i) : value);
        ok = texts[i] != NULL;
    }
    ok = ok ? set_flag(source, target, texts, (int)count)
            : error_set(source->error, "--%s takes a list of one or more plain values", flag->name);
    free((void *)texts);
    free(dumped);
    return ok;
}

static bool take_file(Source *source, const char *path) {
    json_t *entries = config_file_read(path, source->error);
    if (!entries) return error_wrap(source->error, "--config");
    bool ok = true;
    for (void *at = json_object_iter(entries); ok && at; at = json_object_iter_next(entries, at)) {
        char *spelling = xasprintf("--%s", json_object_iter_key(at));
        Target target;
        ok =
            find_target(source, spelling, &target) && take_entry(source, &target, json_object_iter_value(at));
        free(spelling);
    }
    json_decref(entries);
    return ok || error_wrap(source->error, "%s", path);
}

static void merge_and_free(json_t *given, Source *source) {
    json_object_update(given, source->whole);
    json_object_update(given, source->dotted);
    json_decref(source->whole);
    json_decref(source->dotted);
}

/* Names all at once, so that a line is put right in one go. Values stay out: one of them may be a key. */
static bool check_support(const Flags *flags, Command command, Error *error) {
    Buffer missing = {0}, idle = {0};
    FOR_EACH_FLAG(command, group, flag) {
        json_t *value = json_object_get(flags->given, flag->name);
        if (!value) continue;
        if (group->status == FLAG_NO_EFFECT) buffer_printf(&idle, " --%s", flag->name);
        if (group->status != FLAG_MISSING || json_equal(value, json_object_get(flags->defaults, flag->name)))
            continue;
        buffer_printf(&missing, "%s--%s%s", missing.size ? ", " : "", json_is_false(value) ? "no-" : "",
                      flag->name);
        if (flag->fallback && flag->type != FLAG_BOOL)
            buffer_printf(&missing, " other than %s", flag->fallback);
        buffer_printf(&missing, " (%s)", flag->help);
    }
    bool ok = missing.size == 0;
    if (!ok) error_format(error, "not supported by this version, so leave out: %s", missing.data);
    if (ok && idle.size) log_info("Accepted without effect, as nibble has no use for them:%s", idle.data);
    buffer_free(&missing);
    buffer_free(&idle);
    return ok;
}

Flags *flags_parse(Command command, int count, const char *const *args, Error *error) {
    Flags *flags = xmalloc(sizeof *flags);
    *flags = (Flags){command, json_object(), json_object()};
    FOR_EACH_FLAG(command, group, flag) {
        json_t *value = flag->fallback ? flag_read(flag, flag->fallback, error) : json_null();
        CHECK(json_object_set_new(flags->defaults, flag->name, value) == 0);
    }

    Source line = {command, json_object(), json_object(), error};
    Source file = {command, json_object(), json_object(), error};
    bool ok = check_line_ends(count, args, error) && take_args(&line, count, args);
    const char *path = json_string_value(json_object_get(line.whole, "config"));
    if (ok && path) ok = take_file(&file, path);
    merge_and_free(flags->given, &file);
    merge_and_free(flags->given, &line);

    if (command == COMMAND_BENCH_KERNELS) {
        const char *extra = json_string_value(json_object_get(flags->given, "model"));
        if (ok && extra)
            ok = error_set(error, "unexpected argument '%s': bench kernels takes no model", extra);
    } else if (command == COMMAND_BENCH_SERVE) {
        const char *name = flags_text(flags, "model");
        if (ok && name && strstr(name, "://"))
            ok = error_set(error, "'%s' was taken for the model's name; write --base-url before it", name);
    } else if (ok) {
        ok = flags_given(flags, "model")
                 ? check_support(flags, command, error)
                 : error_set(error, "no model: give a folder or a Hugging Face id before the flags");
    }
    if (ok) return flags;
    flags_free(flags);
    return NULL;
}

void flags_set(Flags *flags, const char *name, const char *text) {
    CHECK(flags_has(flags, name));
    json_object_del(flags->given, name);
    Error unused;
    FOR_EACH_FLAG(flags->command, group, flag) {
        if (text && strcmp(flag->name, name) == 0)
            CHECK(json_object_set_new(flags->given, name, flag_read(flag, text, &unused)) == 0);
    }
}

void flags_free(Flags *flags) {
    if (!flags) return;
    json_decref(flags->given);
    json_decref(flags->defaults);
    free(flags);
}

json_t *flags_json(const Flags *flags, const char *name) {
    json_t *fallback = json_object_get(flags->defaults, name), *given = json_object_get(flags->given, name);
    CHECK(fallback != NULL);
    return given ? given : json_is_null(fallback) ? NULL : fallback;
}

bool flags_has(const Flags *flags, const char *name) {
    return json_object_get(flags->defaults, name) != NULL;
}

bool flags_given(const Flags *flags, const char *name) {
    return flags_json(flags, name) && json_object_get(flags->given, name);
}

bool flags_bool(const Flags *flags, const char *name) {
    const json_t *value = flags_json(flags, name);
    return json_is_true(value);
}

int64_t flags_int(const Flags *flags, const char *name) {
    return json_integer_value(flags_json(flags, name));
}

double flags_real(const Flags *flags, const char *name) { return json_number_value(flags_json(flags, name)); }

const char *flags_text(const Flags *flags, const char *name) {
    return json_string_value(flags_json(flags, name));
}

bool flags_is(const Flags *flags, const char *name, const char *text) {
    const char *value = flags_text(flags, name);
    return value && strcmp(value, text) == 0;
}
