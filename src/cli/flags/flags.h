/* The command line, in vLLM's syntax (docs/flags.md). flag_table.c says which flags exist.
 * Flags never change once a command runs, so any thread may read them. What a getter returns lives as long as
 * they do. */
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "cli/flags/faults.h"

typedef enum {
    COMMAND_SERVE = 1,
    COMMAND_BENCH = 2,
    COMMAND_BENCH_KERNELS = 4,
    COMMAND_BENCH_SERVE = 8,
    COMMAND_BENCH_SUITE = 64,
    COMMAND_BENCH_CLIENTS = COMMAND_BENCH_SERVE | COMMAND_BENCH_SUITE,
    /* These come with COMMAND_SERVE, whose flags they add to. */
    COMMAND_INSPECT = 16,
    COMMAND_CHAT = 32,
    COMMAND_PERPLEXITY = 128,
    COMMAND_TARGETS = COMMAND_CHAT | COMMAND_PERPLEXITY, /* their model may be a running server */
} Command;

typedef struct Flags Flags;

/* `args` follow the sub-command. Reads the file of --config, and refuses flags whose feature is missing. The
 * model argument becomes the flag "model". A flag with a fault counts as not given. Never NULL. */
Flags *flags_read(Command command, int count, const char *const *args, Faults *faults);

/* Names the given flags that have no effect. */
void flags_log_idle(const Flags *flags);

/* As if `text`, which must be valid, had been given; NULL takes the flag back. Before any thread starts. */
void flags_set(Flags *flags, const char *name, const char *text);
void flags_free(Flags *flags);

/* `name` is a flag of the table, without dashes. A flag with no value and no default is false, 0 or NULL. */
bool flags_has(const Flags *flags, const char *name); /* whether the command has it, as getters require */
bool flags_given(const Flags *flags, const char *name);
bool flags_bool(const Flags *flags, const char *name);
int64_t flags_int(const Flags *flags, const char *name);
double flags_real(const Flags *flags, const char *name);
const char *flags_text(const Flags *flags, const char *name);
bool flags_is(const Flags *flags, const char *name, const char *text);
json_t *flags_json(const Flags *flags, const char *name); /* also the array of a list */
