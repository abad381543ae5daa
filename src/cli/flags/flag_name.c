/* From a flag's spelling, which may be a prefix or an alias, to its row of the table. */
#include <string.h>

#include "base/buffer.h"
#include "base/words.h"
#include "cli/flags/flag_table.h"
#include "cli/flags/spelling.h"

static void explain_unknown(Command command, const char *spelling, Error *error) {
    Guess guess = {.typed = spelling + strspn(spelling, "-")};
    FOR_EACH_FLAG(command, group, flag) {
        char negative[LONGEST_NAME];
        snprintf(negative, sizeof negative, "no-%s", flag->name);
        guess_offer(&guess, flag->name);
        if (flag->type == FLAG_BOOL) guess_offer(&guess, negative);
        if (flag->alias && strcmp(flag->alias, guess.typed) == 0) { /* "--tp" */
            error_format(error, "unknown flag %s; did you mean --%s?", spelling, flag->name);
            return;
        }
    }
    if (*guess.nearest)
        error_format(error, "unknown flag %s; did you mean --%s?", spelling, guess.nearest);
    else
        error_format(error, "unknown flag %s; --help=all lists the flags", spelling);
}

/* The flags that a spelling is the start of. */
typedef struct {
    Buffer names;
    int count;
    const Flag *last;
    bool negated;
} Candidates;

static void add_candidate(Candidates *candidates, const char *name, const Flag *flag, bool negated) {
    buffer_printf(&candidates->names, "%s%s", candidates->count++ ? ", " : "", name);
    candidates->last = flag;
    candidates->negated = negated;
}

static const Flag *find_whole(Command command, const char *spelling, bool *negated) {
    FOR_EACH_FLAG(command, group, flag) {
        *negated = flag->type == FLAG_BOOL && starts_with(spelling, "--no-");
        if (starts_with(spelling, "--") &&
            strcmp(spelling + strlen(*negated ? "--no-" : "--"), flag->name) == 0)
            return flag;
        if (flag->alias && strcmp(flag->alias, spelling + 1) == 0) return flag;
    }
    return NULL;
}

static Candidates find_by_prefix(Command command, const char *spelling, bool working) {
    Candidates candidates = {0};
    FOR_EACH_FLAG(command, group, flag) {
        if ((group->status == FLAG_WORKS) != working || flag->only_whole) continue;
        for (int no = 0; no <= (flag->type == FLAG_BOOL); no++) {
            char full[LONGEST_NAME];
            snprintf(full, sizeof full, "--%s%s", no ? "no-" : "", flag->name);
            if (strlen(spelling) > strlen("--") && starts_with(full, spelling))
                add_candidate(&candidates, full, flag, no);
        }
    }
    return candidates;
}

const Flag *flag_find(Command command, const char *spelling, bool *negated, Error *error) {
    const Flag *whole = find_whole(command, spelling, negated);
    if (whole) return whole;
    /* Working flags come first, so that a prefix keeps its meaning when vLLM gains one that nibble passes
     * over. */
    Candidates candidates = find_by_prefix(command, spelling, true);
    if (candidates.count == 0) candidates = find_by_prefix(command, spelling, false);
    if (candidates.count == 0) explain_unknown(command, spelling, error);
    if (candidates.count > 1)
        error_format(error, "%s is ambiguous; write one of %s", spelling, candidates.names.data);
    buffer_free(&candidates.names);
    *negated = candidates.negated;
    return candidates.count == 1 ? candidates.last : NULL;
}
