/* Values in Python's spelling, which models write where JSON belongs. */
#pragma once

#include "base/buffer.h"

/* Appends the same value as compact JSON. It reads True, False, None and JSON's three words, numbers, strings
 * in either quotes, lists, tuples and dicts with string keys. As in Python, (1) is 1 and (1,) a tuple, which
 * becomes a list. False, with `out` in any state, for all else. */
bool python_literal_to_json(Buffer *out, const char *text, size_t size);
