#include "cli/bench/breakdown.h"

#include <stdio.h>

#include "base/memory.h"

static const char *const NAMES[PART_COUNT] = {
    [PART_IDLE] = "idle",       [PART_EMBED] = "embed",   [PART_QKV] = "qkv",
    [PART_STORE] = "store",     [PART_ATTEND] = "attend", [PART_OUTPUT] = "output",
    [PART_MLP] = "mlp",         [PART_ROUTER] = "router", [PART_SHARED] = "shared",
    [PART_HEAD] = "head",       [PART_SAMPLE] = "sample", [PART_DRAFT] = "draft",
    [PART_EXPERTS] = "experts", [PART_RECUR] = "delta",   [PART_STREAMS] = "streams",
    [PART_INDEX] = "index",     [PART_FETCH] = "fetch",
};

static void add_part(Report *report, Case shape, const char *phase, Part part, double seconds) {
    char name[64];
    snprintf(name, sizeof name, "%s_%s_us", phase, NAMES[part]);
    if (seconds > 0) report_add(report, shape, name, 1e6 * seconds);
}

/* What the profiled steps took beyond the plain ones is put down to the readings, in equal parts. */
static void step_parts(const Profile *decode, double step_seconds, double seconds[PART_COUNT]) {
    double steps = decode->readings[PART_IDLE], extra = -steps * step_seconds, readings = 0;
    for (Part part = 0; part < PART_COUNT; part++) {
        extra += decode->seconds[part];
        readings += decode->readings[part];
    }
    for (Part part = 0; part < PART_COUNT; part++)
        seconds[part] = MAX(0, decode->seconds[part] - extra * decode->readings[part] / readings) / steps;
}

void breakdown_report(Report *report, Case shape, const Profile *prefill, const Profile *decode,
                      double step_seconds) {
    double step[PART_COUNT] = {0};
    bool decoded = step_seconds > 0 && decode->readings[PART_IDLE] > 0;
    if (decoded) step_parts(decode, step_seconds, step);
    puts("\n        operation   prefill ms   decode us   share");
    for (Part part = 0; part < PART_COUNT; part++) {
        /* Before a prompt, the device idles for want of work. */
        double in_prefill = part == PART_IDLE ? 0 : prefill->seconds[part];
        add_part(report, shape, "prefill", part, in_prefill);
        add_part(report, shape, "decode", part, step[part]);
        if (in_prefill > 0 || step[part] > 0)
            printf("%17s %12.2f %11.1f %6.1f%%\n", NAMES[part], 1e3 * in_prefill, 1e6 * step[part],
                   decoded ? 100 * step[part] / step_seconds : 0);
    }
    if (decode->sorted_layers > 0)
        printf("        A decoding step hits %.1f experts a layer\n",
               decode->experts_hit / decode->sorted_layers);
    putchar('\n');
}
