#include "cli/bench/report.h"

#include <errno.h>
#include <string.h>

#include "base/json.h"
#include "base/log.h"
#include "base/memory.h"

static int item(const json_t *list, size_t index) {
    return (int)json_integer_value(json_array_get(list, index));
}

/* The members that tell the case's row from the others. */
static json_t *new_row(Case shape) {
    if (shape.work) return json_pack("{ss}", "work", shape.work);
    return json_pack("{si si si}", "input", shape.input, "output", shape.output, "streams", shape.streams);
}

static json_t *find_row(const json_t *rows, Case shape) {
    json_t *wanted = new_row(shape), *found = NULL;
    for (size_t i = 0; !found && i < json_array_size(rows); i++) {
        found = json_array_get(rows, i);
        const char *key;
        json_t *value;
        json_object_foreach(wanted, key, value) {
            if (!json_equal(value, json_object_get(found, key))) found = NULL;
        }
    }
    json_decref(wanted);
    return found;
}

static Error describe(Case shape) {
    Error text;
    if (shape.work)
        error_format(&text, "'%s'", shape.work);
    else
        error_format(&text, "input %d, output %d and %d streams", shape.input, shape.output, shape.streams);
    return text;
}

static bool read_baseline(Report *report, const char *path, Error *error) {
    report->baseline = json_read_file(path, error);
    if (!report->baseline) return false;
    if (!json_is_word(json_object_get(report->baseline, "command"), report->command))
        return error_set(error, "%s is not from `nibble %s --json`; record it with that", path,
                         report->command);
    for (const Case *shape = report->cases; shape < report->cases + report->count; shape++)
        if (!find_row(json_object_get(report->baseline, "cases"), *shape))
            return error_set(error, "%s has no case of %s; run its own cases, or record it again", path,
                             describe(*shape).message);
    return true;
}

bool report_open_cases(Report *report, const Flags *flags, const char *command, Case *cases, size_t count,
                       Error *error) {
    *report = (Report){cases, count, flags, command, .rows = json_array()};
    const char *path = flags_text(flags, "baseline");
    if (!path || read_baseline(report, path, error)) return true;
    report_close(report);
    return error_wrap(error, "--baseline");
}

bool report_open(Report *report, const Flags *flags, const char *command, Error *error) {
    const json_t *inputs = flags_json(flags, "input-len");
    const json_t *outputs = flags_json(flags, "output-len");
    const json_t *streams = flags_json(flags, "streams");
    Case *cases =
        xcalloc(json_array_size(inputs) * json_array_size(outputs) * json_array_size(streams), sizeof *cases);
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(inputs); i++)
        for (size_t o = 0; o < json_array_size(outputs); o++)
            for (size_t s = 0; s < json_array_size(streams); s++)
                cases[count++] = (Case){item(inputs, i), item(outputs, o), .streams = item(streams, s)};
    return report_open_cases(report, flags, command, cases, count, error);
}

void report_add(Report *report, Case shape, const char *name, double value) {
    json_t *row = find_row(report->rows, shape);
    if (!row) {
        row = new_row(shape);
        json_array_append_new(report->rows, row);
    }
    json_object_set_new(row, name, json_real(value));
}

static bool write_file(const Report *report, const char *path, const char *model, const char *device,
                       Error *error) {
    Buffer text = {0};
    JsonWriter json = {.out = &text, .style = {.key_separator = ": ", .indent = "  "}};
    json_begin_object(&json, NULL);
    json_write_string(&json, "command", report->command);
    json_write_string(&json, "model", model);
    json_write_string(&json, "device", device);
    json_write_value(&json, "cases", report->rows);
    json_end_object(&json);
    FILE *file = fopen(path, "w");
    bool ok = file && fprintf(file, "%s\n", text.data) > 0;
    if (file && fclose(file) != 0) ok = false;
    if (!ok) error_format(error, "--json: cannot write %s: %s", path, strerror(errno));
    buffer_free(&text);
    return ok;
}

/* The share of the old speed that is left, or 1 for a figure too noisy to compare. A lost figure is 0. */
static double speed_kept(Case shape, const char *name, double old, double now) {
    if (shape.work ? strstr(shape.work, "/s") : strstr(name, "_per_second")) return now / old;
    if (shape.work || strstr(name, "_ms_p50")) return now > 0 ? old / now : 0;
    return 1;
}

/* Names the operation of the figure's phase, "prefill" or "decode", whose time grew most. */
static void log_cause(const json_t *old, json_t *row, const char *figure) {
    const char *name, *worst = NULL;
    const json_t *value;
    double most = 0;
    json_object_foreach(row, name, value) {
        bool is_part = strncmp(name, figure, strcspn(figure, "_") + 1) == 0 && strstr(name, "_us");
        double growth = json_number_value(value) - json_number_value(json_object_get(old, name));
        if (is_part && growth > most) {
            most = growth;
            worst = name;
        }
    }
    if (worst)
        log_error("The operation that lost most: %s went from %.5g to %.5g", worst,
                  json_number_value(json_object_get(old, worst)),
                  json_number_value(json_object_get(row, worst)));
}

static int log_slowdowns(const Report *report, Case shape) {
    json_t *old = find_row(json_object_get(report->baseline, "cases"), shape);
    json_t *row = find_row(report->rows, shape);
    int count = 0;
    for (void *at = json_object_iter(old); at; at = json_object_iter_next(old, at)) {
        const char *name = json_object_iter_key(at);
        double before = json_number_value(json_object_iter_value(at));
        double now = json_number_value(json_object_get(row, name));
        if (before <= 0 || speed_kept(shape, name, before, now) >= 1 - flags_real(report->flags, "tolerance"))
            continue;
        log_error("Slower at %s: %s went from %.5g to %.5g", describe(shape).message, name, before, now);
        log_cause(old, row, name);
        count++;
    }
    return count;
}

bool report_finish(const Report *report, const char *model, const char *device, Error *error) {
    const char *path = flags_text(report->flags, "json");
    if (path && !write_file(report, path, model, device, error)) return false;
    int slower = 0;
    for (size_t i = 0; report->baseline && i < report->count; i++)
        slower += log_slowdowns(report, report->cases[i]);
    return !slower || error_set(error, "figures more than %g%% slower than the baseline: %d",
                                100 * flags_real(report->flags, "tolerance"), slower);
}

void report_close(Report *report) {
    free(report->cases);
    json_decref(report->rows);
    json_decref(report->baseline);
}
