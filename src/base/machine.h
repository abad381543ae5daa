/* What this process may use of the machine, control groups included. `root` is "" but in tests, where it is a
 * folder that holds proc/ and sys/. Any thread. */
#pragma once

#include <stddef.h>

/* Processors in the affinity mask, or fewer under a quota. At least 1. */
int machine_processors(const char *root);

/* The machine's MemAvailable: free memory, and caches that the kernel would give up. 0 if unknown. */
size_t machine_available_bytes(const char *root);

/* Memory that can be had without swapping, or what a control group's limit leaves if that is less. */
size_t machine_free_bytes(const char *root);

/* The absolute path of this program's file. The caller frees it. */
char *machine_program_path(void);
