/* Finds what a mistyped word was meant to be. */
#pragma once

enum { LONGEST_NAME = 64 };

/* Set `typed`, zero the rest, and offer every name. */
typedef struct {
    const char *typed;
    char nearest[LONGEST_NAME]; /* empty if none is near */
    int edits;
} Guess;

void guess_offer(Guess *guess, const char *name);
