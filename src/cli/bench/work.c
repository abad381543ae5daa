#include "cli/bench/work.h"

#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "cli/flags/flag_table.h"

enum { MOST_AXES = 3, MOST_WORKS = 10000, MOST_STREAMS = 4096, MOST_TURNS = 1000, MOST_TOKENS = 1 << 24 };

typedef struct {
    const char *flag, *form, *example;
    int axes;
    int most[MOST_AXES];
    const char *defaults[4];
} Syntax;

static const Syntax SYNTAX[WORK_KINDS] = {
    [WORK_DECODE] = {"decode",
                     "STREAMSxCONTEXT",
                     "1,8x32K",
                     2,
                     {MOST_STREAMS, MOST_TOKENS},
                     {"1x1K,32K,100K", "8x1K,32K", "32,128x1K"}},
    [WORK_STEP] =
        {"step", "STREAMSxCONTEXT", "1,8x32K", 2, {MOST_STREAMS, MOST_TOKENS}, {"1x1K,32K,100K", "8x1K,32K"}},
    [WORK_PREFILL] = {"prefill", "TOKENS", "512,8K", 1, {MOST_TOKENS}, {"512,8K,32K"}},
    [WORK_TURN] = {"turn",
                   "NEWxCACHED",
                   "200x32K,100K",
                   2,
                   {MOST_TOKENS, MOST_TOKENS},
                   {"200x1K,32K,100K", "2000x32K"}},
    [WORK_AGENTS] = {"agents",
                     "AGENTSxTURNSxCONTEXT",
                     "8x6x24K",
                     3,
                     {MOST_STREAMS, MOST_TURNS, MOST_TOKENS},
                     {"8x6x24K"}},
};

static void name_work(Work *work) {
    char context[16], *name = work->name;
    size_t size = sizeof work->name;
    bool is_round = work->context % 1024 == 0;
    snprintf(context, sizeof context, "%d%s", is_round ? work->context / 1024 : work->context,
             is_round ? "K" : "");
    switch (work->kind) {
    case WORK_DECODE: snprintf(name, size, "decode %d x %s, tokens/s", work->streams, context); break;
    case WORK_STEP: snprintf(name, size, "step %d x %s, ms", work->streams, context); break;
    case WORK_PREFILL: snprintf(name, size, "prefill %d, ms", work->added); break;
    case WORK_TURN: snprintf(name, size, "%d new after %s cached, ms", work->added, context); break;
    default: snprintf(name, size, "%d agents x %d turns from %s, s", work->streams, work->turns, context);
    }
}

static Work make_work(WorkKind kind, const int *numbers, int output) {
    switch (kind) {
    case WORK_PREFILL: return (Work){kind, .streams = 1, .added = numbers[0]};
    case WORK_TURN: return (Work){kind, .streams = 1, .added = numbers[0], .context = numbers[1]};
    case WORK_AGENTS: return (Work){kind, .streams = numbers[0], .turns = numbers[1], .context = numbers[2]};
    default: return (Work){kind, .streams = numbers[0], .context = numbers[1], .output = output};
    }
}

static void add_once(WorkList *list, Work work) {
    name_work(&work);
    for (size_t i = 0; i < list->count; i++)
        if (strcmp(list->all[i].name, work.name) == 0) return;
    RESERVE(list->all, list->capacity, list->count + 1);
    list->all[list->count++] = work;
}

/* An array with the numbers of each axis, or NULL. */
static json_t *read_axes(const Syntax *syntax, const char *text, Error *error) {
    json_t *axes = json_array();
    char *copy = xstrdup(text), *rest = copy;
    bool ok = true;
    for (int axis = 0; ok && axis < syntax->axes && rest; axis++) {
        Flag numbers = {syntax->flag, FLAG_INTS, .min = 1, .max = syntax->most[axis]};
        ok = json_array_append_new(axes, flag_read(&numbers, strsep(&rest, "x"), error)) == 0;
    }
    if (ok && (rest || json_array_size(axes) < (size_t)syntax->axes))
        ok = error_set(error, "--%s takes %s, as in %s, not '%s'", syntax->flag, syntax->form,
                       syntax->example, text);
    free(copy);
    if (!ok) json_decref(axes);
    return ok ? axes : NULL;
}

/* Adds every combination of the axes' numbers. The last axis changes fastest. */
static bool add_sweep(WorkList *list, WorkKind kind, const char *text, const Flags *flags, Error *error) {
    const Syntax *syntax = &SYNTAX[kind];
    json_t *axes = read_axes(syntax, text, error);
    if (!axes) return false;
    size_t count = 1;
    for (int axis = 0; axis < syntax->axes; axis++) count *= json_array_size(json_array_get(axes, axis));
    bool ok = list->count + count <= MOST_WORKS ||
              error_set(error, "--%s makes more than %d workloads; name fewer", syntax->flag, MOST_WORKS);
    for (size_t i = 0; ok && i < count; i++) {
        int numbers[MOST_AXES] = {0};
        size_t rest = i;
        for (int axis = syntax->axes - 1; axis >= 0; axis--) {
            const json_t *values = json_array_get(axes, axis);
            numbers[axis] = (int)json_integer_value(json_array_get(values, rest % json_array_size(values)));
            rest /= json_array_size(values);
        }
        add_once(list, make_work(kind, numbers, (int)flags_int(flags, "output-len")));
    }
    json_decref(axes);
    return ok;
}

bool work_add_named(WorkList *list, const Flags *flags, Error *error) {
    for (WorkKind kind = 0; kind < WORK_KINDS; kind++) {
        const json_t *sweeps = flags_json(flags, SYNTAX[kind].flag);
        for (size_t i = 0; i < json_array_size(sweeps); i++)
            if (!add_sweep(list, kind, json_string_value(json_array_get(sweeps, i)), flags, error))
                return false;
    }
    return true;
}

void work_add_defaults(WorkList *list, const Flags *flags, bool drafts) {
    Error error;
    for (WorkKind kind = 0; kind < WORK_KINDS; kind++) {
        if (kind == (drafts ? WORK_DECODE : WORK_STEP)) continue;
        for (const char *const *sweep = SYNTAX[kind].defaults; *sweep; sweep++)
            CHECK(add_sweep(list, kind, *sweep, flags, &error));
    }
}

int64_t work_length(const Work *work) {
    if (work->kind == WORK_AGENTS)
        return work->context + (int64_t)(work->turns - 1) * AGENT_TURN_TOKENS + AGENT_REPLY_TOKENS;
    return (int64_t)work->context + work->added + work->output + 1;
}
