/* The sub-commands. Each runs to its end on the main thread; false comes with a message for the user. */
#pragma once

#include "cli/flags/flags.h"

/* Reads the flags, checks all that can be without opening a model, and applies those that concern the whole
 * process. With faults it gives NULL and the last one, having logged the others. */
Flags *flags_parse(Command command, int count, const char *const *args, Error *error);

bool serve_run(const Flags *flags, Error *error);
bool chat_run(const Flags *flags, Error *error);
bool perplexity_run(const Flags *flags, Error *error);
bool inspect_run(const Flags *flags, Error *error);
bool check_run(const Flags *flags, Error *error);
bool bench_run(const Flags *flags, Error *error);
bool bench_serve_run(const Flags *flags, Error *error);
bool bench_suite_run(const Flags *flags, Error *error);
bool bench_kernels_run(const Flags *flags, Error *error);
