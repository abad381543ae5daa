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
    json_t *whole;            /* by name */
    json_t *dotted;           /* by name; replaces the whole object, in whichever order they came */
    const char *path;         /* of the file, or NULL */
    const json_t *overruling; /* for the file: what the command line sets */
    Faults *faults;
    Error *error; /* the fault of the flag at hand */
} Source;

typedef struct {
    const Flag *flag;
    bool negated;
    const char *key; /* after the first dot, or NULL */
} Target;

static void report(Source *source) {
    if (source->path) error_prepend(source->error, "%s", source->path);
    *faults_add(source->faults) = *source->error;
}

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
    /* Python's word for a setting that is left unset. */
    if (strcmp(texts[0], "None") == 0 && !flag->fallback && !flag->protects && !is_list(flag)) return true;
    bool bare = flag->may_be_bare && strcasecmp(texts[0], "true") == 0;
    json_t *value = !bare                    ? flag_read(flag, texts[0], source->error)
                    : flag->type == FLAG_INT ? json_integer(0)
                                             : json_string("");
    for (int i = 1; value && i < count; i++) {
        json_t *more = flag_read(flag, texts[i], source->error);
        if (json_array_extend(value, more) != 0) {
            json_decref(value);
            value = NULL;
        }
        json_decref(more);
    }
    if (!value && flag->help && has_no_effect(flag)) {
        Error cause = *source->error;
        error_format(source->error, "%s; %s", cause.message, flag->help);
    }
    if (!value) return false;
    if (target->negated) value = json_boolean(json_is_false(value));
    if (json_object_get(source->whole, flag->name))
        log_warning("--%s is given more than once; the last one wins", flag->name);
    json_object_set_new(source->whole, flag->name, value);
    return true;
}

static int count_values(int most, const char *const *args) {
    int values = 0;
    while (values < most && !looks_like_flag(args[values])) values++;
    return values;
}

/* Returns how many of `args` it took, the flag included. An unknown flag takes all that could be its values.
 */
static int take_flag(Source *source, int count, const char *const *args) {
    bool level = args[0][1] == 'O' && isdigit((unsigned char)args[0][2]); /* -O3 has no separator */
    size_t size = level ? 2 : strcspn(args[0], "=");
    const char *joined = level ? args[0] + 2 : args[0][size] ? args[0] + size + 1 : NULL;
    char *spelling = xasprintf("%.*s", (int)size, args[0]);
    Target target;
    bool ok = find_target(source, spelling, &target);
    const Flag *flag = target.flag;
    if (ok && !joined && flag->type == FLAG_BOOL) joined = "true";
    int values = joined ? 0 : count_values(!ok || is_list(flag) ? count - 1 : MIN(1, count - 1), args + 1);
    /* After a number that may be left out, a word is the model. */
    if (ok && values && flag->may_be_bare && flag->type == FLAG_INT && !isdigit((unsigned char)args[1][0]))
        values = 0;
    if (ok && !joined && !values && flag->may_be_bare) joined = "true";
    if (ok && !joined && !values) ok = error_set(source->error, "--%s needs a value", flag->name);
    ok = ok && (joined ? set_flag(source, &target, &joined, 1) : set_flag(source, &target, args + 1, values));
    if (!ok) report(source);
    free(spelling);
    return 1 + values;
}

/* The return would become part of a name, unseen. A value of several lines, such as a template, may have one.
 */
static bool has_carriage_return(int count, const char *const *args) {
    for (int i = 0; i < count; i++)
        if (*args[i] && args[i][strlen(args[i]) - 1] == '\r' && !strchr(args[i], '\n')) return true;
    return false;
}

static void take_args(Source *source, int count, const char *const *args) {
    const char *model = NULL;
    for (int at = 0; at < count;) {
        if (looks_like_flag(args[at])) {
            at += take_flag(source, count - at, args + at);
        } else if (model) {
            error_format(faults_add(source->faults), "unexpected argument '%s' after the model '%s'",
                         args[at++], model);
        } else {
            model = args[at++];
        }
    }
    if (json_object_get(source->whole, "model")) {
        if (model)
            error_format(faults_add(source->faults), "the model is given twice: as '%s' and by --model",
                         model);
        else if (!(source->command & COMMAND_BENCH_CLIENTS))
            log_warning("--model is deprecated: give the model as the first argument");
    }
    if (model) json_object_set_new(source->whole, "model", json_string_nocheck(model));
}

/* A mapping, or a list where the flag takes none, stands for its JSON text. */
static bool take_entry(Source *source, const Target *target, const json_t *value) {
    const Flag *flag = target->flag;
    if (json_is_null(value))
        return !flag->protects || json_object_get(source->overruling, flag->name) ||
               error_set(source->error, "%s has no value; give one, or remove the line to do without",
                         flag->name);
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

static void take_file(Source *source) {
    json_t *entries = config_file_read(source->path, source->error);
    if (!entries) error_format(faults_add(source->faults), "--config: %s", source->error->message);
    const char *key;
    json_t *value;
    json_object_foreach(entries, key, value) {
        char *spelling = xasprintf("--%s", key);
        Target target;
        if (!find_target(source, spelling, &target) || !take_entry(source, &target, value)) report(source);
        free(spelling);
    }
    json_decref(entries);
}

static void merge_and_free(json_t *given, Source *source) {
    json_object_update(given, source->whole);
    json_object_update(given, source->dotted);
    json_decref(source->whole);
    json_decref(source->dotted);
}

/* Values stay out of the messages: one of them may be a key. */
static void refuse_missing(const Flags *flags, Faults *faults) {
    FOR_EACH_FLAG(flags->command, group, flag) {
        json_t *value = json_object_get(flags->given, flag->name);
        if (!value || group->status != FLAG_MISSING ||
            json_equal(value, json_object_get(flags->defaults, flag->name)))
            continue;
        bool has_usual = flag->fallback && flag->type != FLAG_BOOL;
        error_format(faults_add(faults), "--%s%s%s%s is not supported; %s", json_is_false(value) ? "no-" : "",
                     flag->name, has_usual ? " other than " : "", has_usual ? flag->fallback : "",
                     flag->help);
    }
}

void flags_log_idle(const Flags *flags) {
    Buffer idle = {0};
    FOR_EACH_FLAG(flags->command, group, flag) {
        if (group->status == FLAG_NO_EFFECT && flags_given(flags, flag->name))
            buffer_printf(&idle, " --%s", flag->name);
    }
    if (idle.size) log_info("Accepted without effect, as nibble has no use for them:%s", idle.data);
    buffer_free(&idle);
}

static void check_model(const Flags *flags, Faults *faults) {
    const char *model = json_string_value(json_object_get(flags->given, "model"));
    if (flags->command == COMMAND_BENCH_KERNELS) {
        if (model)
            error_format(faults_add(faults), "unexpected argument '%s': bench kernels takes no model", model);
    } else if (flags->command & COMMAND_BENCH_CLIENTS) {
        if (model && strstr(model, "://"))
            error_format(faults_add(faults),
                         "'%s' was taken for the model's name; write --base-url before it", model);
    } else if (!model &&
               !faults->count) { /* an unknown flag may have taken it, or a faulty file may hold it */
        error_format(faults_add(faults), "no model: give a folder or a Hugging Face id before the flags");
    }
}

Flags *flags_read(Command command, int count, const char *const *args, Faults *faults) {
    Error error;
    Flags *flags = xmalloc(sizeof *flags);
    *flags = (Flags){command, json_object(), json_object()};
    FOR_EACH_FLAG(command, group, flag) {
        json_t *value = flag->fallback ? flag_read(flag, flag->fallback, &error) : json_null();
        CHECK(json_object_set_new(flags->defaults, flag->name, value) == 0);
    }
    if (has_carriage_return(count, args)) {
        error_format(
            faults_add(faults),
            "an argument ends in a carriage return; save the script with Unix line ends, as dos2unix does");
        return flags;
    }

    Source line = {command, json_object(), json_object(), .faults = faults, .error = &error};
    take_args(&line, count, args);
    const char *path = json_string_value(json_object_get(line.whole, "config"));
    Source file = {command, json_object(), json_object(), path, line.whole, faults, &error};
    if (path) take_file(&file);
    merge_and_free(flags->given, &file);
    merge_and_free(flags->given, &line);
    check_model(flags, faults);
    refuse_missing(flags, faults);
    return flags;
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
