#include "backend/cpu/drafts.h"

#include "backend/cpu/vector.h"
#include "base/memory.h"

enum { EH_PROJ, ATTENTION, EXPERTS, HEAD, DRAFT_LAYERS };

static Match find_match(const Slot *slot, const Limits *limits) {
    const DraftRules *rules = &limits->draft_rules;
    Match match = {0};
    for (int end = slot->length - 1; end > 0 && match.length < rules->ngram_max; end--) {
        int length = match_length(slot->history, end, slot->length, rules->ngram_max);
        if (length > match.length) match = (Match){.end = end, .length = length};
    }
    match.drafts = match_drafts(rules, match.length, limits->drafts);
    return match;
}

Drafts drafts_look_up(Slot *slot, const Limits *limits) {
    Match match = slot->mtp_drafts < limits->drafts ? find_match(slot, limits) : (Match){0};
    Drafts drafts = {.match_length = match.length};
    int32_t *own = slot->history + slot->length;
    bool agrees = true;
    for (int j = 0; j < limits->drafts; j++) {
        int32_t offered = match_draft(match, slot->history, slot->length, j);
        if (j < slot->mtp_drafts)
            agrees &= offered == own[j];
        else
            own[j] = agrees ? offered : NO_DRAFT;
        drafts.tokens[j] = own[j];
        drafts.looked_up[j] = offered;
    }
    return drafts;
}

/* Moves to the front the rows that were accepted or, with `draft` from 0, that lead to that draft. */
enum { ACCEPTED_ROWS = -1 };

static void keep_rows(const Context *context, Pass *step, Row *rows, int draft) {
    size_t hidden = context->program->hidden;
    int kept = 0;
    for (int r = 0; r < step->count; r++) {
        const Slot *slot = &context->slots.slots[rows[r].slot];
        int past_last = rows[r].position - (slot->length - 2);
        if (draft == ACCEPTED_ROWS ? past_last > 0 : past_last != draft || draft >= slot->mtp_drafts)
            continue;
        if (kept < r) memcpy(step->x + kept * hidden, step->x + r * hidden, hidden * sizeof(float));
        rows[kept++] = rows[r];
    }
    step->count = kept;
}

/* The state is that of the head that last read it, after its norm. */
static void join_states(const Context *context, const Layer *eh_proj, const Layer *head, const Pass *step) {
    int hidden = context->program->hidden;
    for (float *x = step->x; x < step->x + (size_t)step->count * hidden; x += hidden)
        norm_apply(&head->op->norm, x, hidden, x);
    layer_run(context, eh_proj, step);
}

void drafts_predict(const Context *context, const Layers *layers, Pass step, Row *rows, int head_cut,
                    TapFunction *tap, void *tap_context) {
    const Program *program = context->program;
    const Layer *layer = layers->drafts;
    CHECK(program->draft_op_count == DRAFT_LAYERS);

    /* Most rows only have to fill the cache. Those that go on store the same values again. */
    keep_rows(context, &step, rows, ACCEPTED_ROWS);
    join_states(context, &layer[EH_PROJ], layers->head, &step);
    Pass storing = step;
    storing.only_stores = true;
    layer_run(context, &layer[ATTENTION], &storing);
    keep_rows(context, &step, rows, 0);
    for (int draft = 0; step.count; draft++) {
        if (draft > 0) join_states(context, &layer[EH_PROJ], &layer[HEAD], &step);
        layer_run(context, &layer[ATTENTION], &step);
        layer_run(context, &layer[EXPERTS], &step);
        for (int first = 0; first < step.count; first += HEAD_ROWS) {
            Pass part = pass_part(context, &step, first, HEAD_ROWS);
            Floats logits = head_draft(context, &layer[HEAD].head, &layer[HEAD].op->norm, &part, head_cut);
            if (tap) tap(tap_context, program->op_count + draft, floats_row(logits, 0), part.count);
        }
        for (int r = 0; r < step.count; r++) rows[r].position++;
        keep_rows(context, &step, rows, draft + 1);
    }
}
