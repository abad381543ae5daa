/* Typed reads from a JSON object of settings. A null counts as absent.
 *
 * Reads share one Error, which starts empty and keeps the first fault. A faulty read still returns a value in
 * the range asked for, so a caller reads many keys and then asks config_ok once. */
#pragma once

#include <limits.h>
#include <math.h>

#include "base/json.h"

enum { REQUIRED = INT_MIN }; /* as a fallback: the key must be there */

typedef struct {
    const json_t *object; /* NULL reads as an empty object */
    const char *source;   /* the file or the flag, for messages */
    Error *error;
} Config;

/* Opens folder/file, which must hold an object. Release it with json_decref. NULL without a fault means that
 * an `optional` file is not there. */
json_t *config_read(const char *folder, const char *file, bool optional, Error *error);

static inline bool config_ok(Config config) { return !config.error->message[0]; }
void config_fail(Config config, const char *format, ...) PRINTF_LIKE(2);

const json_t *config_find(Config config, const char *key); /* any type, or NULL */
Config config_object(Config config, const char *key);
const json_t *config_array(Config config, const char *key); /* or NULL */
const char *config_string(Config config, const char *key, const char *fallback);
bool config_bool(Config config, const char *key, bool fallback);

/* A fallback may lie outside the range. */
int config_int(Config config, const char *key, int fallback, int least, int most);
double config_number(Config config, const char *key, double fallback, double least, double most);

/* The place of the key's string among `choices`, which end with NULL, ignoring case. Absent means the first.
 */
int config_choice(Config config, const char *key, const char *const *choices);
#define CHOICES(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Of two spellings of a key, `key` if it is there, else `other` if that is, else `key`. */
const char *config_spelling(Config config, const char *key, const char *other);
