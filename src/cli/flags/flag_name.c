/* From a flag's spelling, which may be a prefix or an alias, to its row of the table. */
#include <string.h>

#include "base/buffer.h"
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

static bool starts(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

const Flag *flag_find(Command command, const char *spelling, bool *negated, Error *error) {
    const Flag *found = NULL;
    Buffer candidates = {0};
    int count = 0;
    FOR_EACH_FLAG(command, group, flag) {
        for (int no = 0; no <= (flag->type == FLAG_BOOL); no++) {
            char full[LONGEST_NAME];
            snprintf(full, sizeof full, "--%s%s", no ? "no-" : "", flag->name);
            if (strcmp(full, spelling) == 0 || (flag->alias && strcmp(flag->alias, spelling + 1) == 0)) {
                buffer_free(&candidates);
                *negated = no;
                return flag;
            }
            if (strlen(spelling) < 3 || !starts(full, spelling)) continue;
            buffer_printf(&candidates, "%s%s", count++ ? ", " : "", full);
            found = flag, *negated = no;
        }
    }
    if (count == 0) explain_unknown(command, spelling, error);
    if (count > 1) error_format(error, "%s is ambiguous; write one of %s", spelling, candidates.data);
    buffer_free(&candidates);
    return count == 1 ? found : NULL;
}
