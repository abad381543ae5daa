#include "engine/draft_gain.h"

void draft_gain_add(DraftGain *gain, const StepTime *time, const Entry *entry, int drafts, int accepted) {
    int depth = entry->rows - 1;
    int rows = 1 + (time->skips_missing ? drafts : depth);
    double records = pass_records(&time->model, entry->position);
    gain->entries++;
    gain->tokens += 1 + accepted;
    gain->drafts += depth;
    gain->depth = MAX(gain->depth, depth);
    gain->mtp_drafts = MAX(gain->mtp_drafts, entry->mtp_drafts);
    gain->rows += rows;
    gain->attention_seconds += pass_sequence_seconds(&time->model, records, rows);
    gain->records += records;
    gain->mtp_records += pass_records(&time->mtp, entry->position);
}

void draft_gain_report(const DraftGain *gain, const StepTime *time, int head_cut, DraftStats *stats) {
    if (!gain->entries) return;
    double draft_seconds = pass_seconds(&time->mtp, gain->entries, gain->mtp_records) -
                           step_cut_seconds(time, gain->entries, head_cut);
    double seconds = pass_matrix_seconds(&time->model, gain->rows) + gain->attention_seconds +
                     gain->mtp_drafts * draft_seconds;
    stats->steps++;
    stats->seconds += step_launched_seconds(time, seconds, gain->entries, gain->drafts, gain->depth);
    stats->plain_seconds +=
        pass_seconds(&time->model, gain->entries, gain->records) * gain->tokens / gain->entries;
}
