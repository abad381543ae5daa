#include "engine/costs.h"

/* Fewer bytes than the first say more about latency than about the rate. */
static const double LEAST_BYTES = 32 << 20, REMEMBERED_BYTES = 1 << 30;
enum { REMEMBERED_STEPS = 16 }; /* of full size */

static const double UNKNOWN_ROW_SECONDS = 1e-3;

static void scale(Rate *rate, double factor) {
    rate->amount *= factor;
    rate->seconds *= factor;
}

static void add(Rate *rate, double amount, double seconds, double remembered) {
    if (rate->amount > remembered) scale(rate, remembered / rate->amount);
    rate->amount += amount;
    rate->seconds += seconds;
}

static double work_of(double position, double rows) {
    return rows * (1 + (position + rows / 2) / (double)BALANCED_CONTEXT);
}

void costs_note_load(Costs *costs, Tier tier, double seconds) {
    add(&costs->loading[tier], (double)costs->layout->plan.page_bytes, seconds, REMEMBERED_BYTES);
}

/* Only large chunks of prompts show what a long prefix would cost. */
void costs_note_step(Costs *costs, const Step *step, double seconds) {
    double max_rows = costs->layout->plan.limits.max_rows;
    double work = 0;
    for (int i = step->verifying_count; i < step->entry_count; i++)
        if (step->entries[i].rows > 1) work += work_of(step->entries[i].position, step->entries[i].rows);
    if (work >= max_rows / 2) add(&costs->computing, work, seconds, REMEMBERED_STEPS * max_rows);
}

void costs_note_refusal(Costs *costs, Tier tier) {
    Rate *rate = &costs->loading[tier];
    scale(rate, rate->amount / 2 < LEAST_BYTES ? 0 : 0.5);
}

double costs_of_loading(const Costs *costs, Tier tier, int pages) {
    const Rate *rate = &costs->loading[tier];
    if (rate->amount < LEAST_BYTES) return 0;
    return pages * (double)costs->layout->plan.page_bytes * rate->seconds / rate->amount;
}

double costs_of_computing(const Costs *costs, int first_page, int end_page) {
    const Layout *layout = costs->layout;
    double row_seconds = layout->row_seconds > 0 ? layout->row_seconds : UNKNOWN_ROW_SECONDS;
    if (costs->computing.amount > 0) row_seconds = costs->computing.seconds / costs->computing.amount;
    double page_tokens = layout->plan.page_tokens;
    return row_seconds * work_of(first_page * page_tokens, (end_page - first_page) * page_tokens);
}
