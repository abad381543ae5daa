/* Every flag that nibble knows, and how one name or value is read. All of it is constant. Commands read
 * their flags through flags.h. */
#pragma once

#include <stdio.h>

#include "cli/flags/flags.h"

typedef enum {
    FLAG_BOOL,
    FLAG_INT,  /* with a size suffix or without; `choices` may name a word for -1 */
    FLAG_REAL, /* `choices` likewise */
    FLAG_TEXT,
    FLAG_TEXTS, /* one or more */
    FLAG_INTS,  /* one or more, apart or joined by commas */
    FLAG_JSON,  /* an object, whole or by dotted keys */
} FlagType;

typedef enum {
    FLAG_WORKS,
    FLAG_NO_EFFECT, /* accepted, with a line in the log */
    FLAG_MISSING,   /* refused unless it only restates `fallback` */
} FlagStatus;

typedef struct {
    const char *name;
    FlagType type;
    const char *fallback; /* the default, as a user would write it; or NULL */
    const char *help;     /* NULL hides a flag from --help; for one that does not work, what to use instead */
    const char *alias;    /* after one dash */
    const char *choices;  /* "a|b|c" */
    double min, max;      /* of numbers, where max is not 0 */
    bool may_be_bare;     /* without a value, or with "true", it is given as 0 or as empty text */
    bool only_whole;      /* its name starts like one of vLLM's, whose prefixes must keep their meaning */
    bool protects; /* the server is less safe without it, so a blank in a file is not taken for absence */
} Flag;

typedef struct {
    const char *title;
    FlagStatus status;
    unsigned commands;
    const Flag *flags; /* ended by one without a name */
} FlagGroup;

extern const FlagGroup FLAG_GROUPS[];                 /* ended by one without flags */
extern const Flag NO_EFFECT_FLAGS[], MISSING_FLAGS[]; /* in vllm_flags.c */

#define FOR_EACH_FLAG(command, group, flag)                                                                  \
    for (const FlagGroup *group = FLAG_GROUPS; group->flags; group++)                                        \
        for (const Flag *flag = group->flags; (group->commands & (command)) && flag->name; flag++)

/* `spelling` has its dashes, and no dotted key or value. `negated` tells of a "--no-" before a FLAG_BOOL. */
const Flag *flag_find(Command command, const char *spelling, bool *negated, Error *error);

/* One value, as a new reference; an array for the list types. The message names the flag. */
json_t *flag_read(const Flag *flag, const char *text, Error *error);

/* Sets `key`, such as "a.b" or "a.b+", in the object of a FLAG_JSON. */
bool flag_set_key(json_t *object, const char *key, const char *text, Error *error);
