/* The sub-commands. Each runs to its end on the main thread; false comes with a message for the user. */
#pragma once

#include "cli/flags/flags.h"

bool serve_run(const Flags *flags, Error *error);
bool chat_run(const Flags *flags, Error *error);
bool inspect_run(const Flags *flags, Error *error);
bool check_run(const Flags *flags, Error *error);
bool bench_run(const Flags *flags, Error *error);
bool bench_serve_run(const Flags *flags, Error *error);
bool bench_kernels_run(const Flags *flags, Error *error);
