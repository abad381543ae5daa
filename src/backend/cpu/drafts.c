#include "backend/cpu/drafts.h"

#include "backend/cpu/vector.h"
#include "base/memory.h"

enum { EH_PROJ, ATTENTION, EXPERTS, HEAD, DRAFT_LAYERS };

void drafts_look_up(Slot *slot, const Limits *limits) {
    int32_t *history = slot->history;
    int length = slot->length, best = 0, best_end = 0;
    for (int end = 1; end < length && best < limits->ngram_max; end++) {
        int alike = 0, most = MIN(end, limits->ngram_max);
        while (alike < most && history[end - 1 - alike] == history[length - 1 - alike]) alike++;
        if (alike > best) {
            best = alike;
            best_end = end;
        }
    }
    /* A copy that reaches the end of the history goes on into its own drafts. */
    for (int j = 0; j < limits->drafts; j++)
        history[length + j] = best < limits->ngram_min ? NO_DRAFT : history[best_end + j];
}

/* Moves to the front the rows that lie from `least` to `most` positions before their slot's newest token. */
static void keep_rows(const Context *context, Pass *step, Row *rows, int least, int most) {
    size_t hidden = context->program->hidden;
    int kept = 0;
    for (int r = 0; r < step->count; r++) {
        int before = context->slots.slots[rows[r].slot].length - 1 - rows[r].position;
        if (before < least || before > most) continue;
        if (kept < r) memcpy(step->x + kept * hidden, step->x + r * hidden, hidden * sizeof(float));
        rows[kept++] = rows[r];
    }
    step->count = kept;
}

void drafts_predict(const Context *context, const Layers *layers, Pass step, Row *rows, TapFunction *tap,
                    void *tap_context) {
    const Program *program = context->program;
    const Layer *layer = layers->drafts;
    CHECK(program->draft_op_count == DRAFT_LAYERS);
    keep_rows(context, &step, rows, 1, INT32_MAX); /* the others were rejected */
    for (int draft = 0; draft < context->slots.plan.limits.drafts; draft++) {
        /* The state is that of the head that last read it, after its norm. */
        const Norm *final_norm = draft == 0 ? &layers->head->op->norm : &layer[HEAD].op->norm;
        for (float *x = step.x; x < step.x + (size_t)step.count * program->hidden; x += program->hidden)
            norm_apply(final_norm, x, program->hidden, x);
        layer_run(context, &layer[EH_PROJ], &step);
        layer_run(context, &layer[ATTENTION], &step);
        if (draft == 0) keep_rows(context, &step, rows, 1, 1); /* the others only had to fill the cache */
        layer_run(context, &layer[EXPERTS], &step);
        for (int first = 0; first < step.count; first += HEAD_ROWS) {
            Pass part = pass_part(context, &step, first, HEAD_ROWS);
            Floats logits = head_draft(context, &layer[HEAD].head, &layer[HEAD].op->norm, &part);
            if (tap) tap(tap_context, program->op_count + draft, floats_row(logits, 0), part.count);
        }
        for (int r = 0; r < step.count; r++) rows[r].position++;
    }
}
