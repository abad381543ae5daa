/* nibble bench suite: times a server from outside on the work of agents. docs/benchmarks.md defines it. */
#include <errno.h>
#include <math.h>
#include <regex.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/mix.h"
#include "cli/bench/report.h"
#include "cli/bench/work_timing.h"
#include "cli/commands.h"

typedef struct {
    const Flags *flags;
    WorkTimer timer;
    WorkList list;
    regex_t only;
    ServerDrafts drafts;
    FILE *csv; /* or NULL */
} Suite;

/* Leaves in the list what --only matches and the server can hold. */
static bool choose_work(Suite *suite, Error *error) {
    WorkList *list = &suite->list;
    bool is_named = list->count > 0;
    int64_t limit = flags_int(suite->flags, "max-model-len");
    if (!limit) limit = client_max_model_len(&suite->timer.client);
    if (!is_named && !limit)
        return error_set(error, "%s/v1/models gives no max_model_len for the model; give --max-model-len",
                         suite->timer.client.url);
    if (!is_named) work_add_defaults(list, suite->flags, suite->drafts == DRAFTS_FIXED);

    size_t kept = 0;
    for (const Work *work = list->all; work < list->all + list->count; work++) {
        if (regexec(&suite->only, work->name, 0, NULL, 0) != 0) continue;
        if (!limit || work_length(work) <= limit)
            list->all[kept++] = *work;
        else if (is_named)
            log_warning("Leaving out %s: it needs %lld tokens, and the model has %lld", work->name,
                        (long long)work_length(work), (long long)limit);
    }
    list->count = kept;
    return kept || error_set(error, "no workload both fits the model's length and matches --only");
}

static bool write_row(const Suite *suite, const char *name, double value, Error *error) {
    if (isnan(value)) {
        printf("%-40s %10s\n", name, "-");
    } else {
        int decimals = value < 100 ? 2 : value < 1000 ? 1 : 0;
        printf("%-40s %10.*f\n", name, decimals, value);
        if (suite->csv) fprintf(suite->csv, "\"%s\",%.6g\n", name, value);
    }
    fflush(stdout);
    return !suite->csv || fflush(suite->csv) == 0 || error_set(error, "--csv: %s", strerror(errno));
}

static bool time_all(Suite *suite, Report *report, Error *error) {
    printf("%-40s %10s\n", "work", "value");
    for (size_t i = 0; i < suite->list.count; i++) {
        const Work *work = &suite->list.all[i];
        if (suite->drafts != DRAFTS_NONE && (work->kind == WORK_DECODE || work->kind == WORK_AGENTS))
            log_warning("%s: the server drafts, and random prompts say nothing of real acceptance",
                        work->name);
        double value;
        if (!work_time(&suite->timer, work, &value, error)) return error_wrap(error, "%s", work->name);
        if (!isnan(value)) report_add(report, report->cases[i], "value", value);
        if (!write_row(suite, work->name, value, error)) return false;
    }
    return report_finish(report, suite->timer.client.model, NULL, error);
}

static bool open_csv(Suite *suite, Error *error) {
    const char *path = flags_text(suite->flags, "csv");
    if (!path) return true;
    suite->csv = fopen(path, "w");
    if (!suite->csv) return error_set(error, "--csv: cannot write %s: %s", path, strerror(errno));
    fputs("work,value\n", suite->csv);
    return true;
}

static bool run_list(Suite *suite, Error *error) {
    Case *cases = xcalloc(suite->list.count, sizeof *cases);
    for (size_t i = 0; i < suite->list.count; i++) cases[i].work = suite->list.all[i].name;
    Report report;
    if (!report_open_cases(&report, suite->flags, "bench suite", cases, suite->list.count, error))
        return false;
    bool ok = open_csv(suite, error) && time_all(suite, &report, error);
    if (suite->csv) fclose(suite->csv);
    report_close(&report);
    return ok;
}

bool bench_suite_run(const Flags *flags, Error *error) {
    /* Prompts differ from run to run, or the server's prefix cache would answer the second. */
    Suite suite = {flags, .timer = {.vocab = (int)flags_int(flags, "vocab-size"),
                                    .rounds = (int)flags_int(flags, "rounds"),
                                    .next_key = mix64((uint64_t)(1e9 * clock_seconds()))}};
    const char *only = flags_given(flags, "only") ? flags_text(flags, "only") : "";
    if (regcomp(&suite.only, only, REG_EXTENDED | REG_NOSUB) != 0)
        return error_set(error, "--only is '%s', which is no regular expression; try 'decode 1 x'", only);
    bool ok = work_add_named(&suite.list, flags, error) &&
              client_open_by_flags(&suite.timer.client, flags, error) &&
              work_warm_up(&suite.timer, &suite.drafts, error) && choose_work(&suite, error) &&
              run_list(&suite, error);
    client_close(&suite.timer.client);
    free(suite.list.all);
    regfree(&suite.only);
    return ok;
}
