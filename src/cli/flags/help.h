/* A command's help, for 80 columns. The short form also fits 24 rows. */
#pragma once

#include "cli/flags/flags.h"

typedef struct {
    const char *name, *argument;
    Command command;
    const char *summary;
    const char *examples[2]; /* what follows the name; the second may be NULL */
    const char *usual[12];   /* the flags of the short form, ended by NULL */
} Topic;

/* What a word of the command line asks about: "" for --help, WORD for --help=WORD, or else NULL. */
const char *help_subject(const char *word);

/* "" gives the short form, "all" every flag, and any other subject the flags that mention it.
 * False, with a line in the log, if none does. */
bool help_print(const Topic *topic, const char *subject);
