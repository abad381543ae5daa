#include "cli/flags/spelling.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"

/* Levenshtein distance; `name` is shorter than LONGEST_NAME. */
static int edits_between(const char *typed, const char *name) {
    int row[LONGEST_NAME], size = (int)strlen(name);
    CHECK(size < LONGEST_NAME);
    for (int j = 0; j < LONGEST_NAME; j++) row[j] = j;
    for (; *typed; typed++) {
        int diagonal = row[0]++;
        for (int j = 1; j <= size; j++) {
            int replaced = diagonal + (tolower((unsigned char)*typed) != name[j - 1]);
            diagonal = row[j];
            row[j] = MIN(replaced, 1 + MIN(row[j], row[j - 1]));
        }
    }
    return row[size];
}

void guess_offer(Guess *guess, const char *name) {
    int edits = edits_between(guess->typed, name);
    if (edits > MIN(3, (int)strlen(guess->typed) / 2) || (*guess->nearest && edits >= guess->edits)) return;
    guess->edits = edits;
    snprintf(guess->nearest, sizeof guess->nearest, "%s", name);
}
