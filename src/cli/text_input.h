/* Plain text that a user hands to a command. */
#pragma once

#include "base/buffer.h"

enum { TEXT_INPUT_MAX_MIB = 16 };

/* Reads a UTF-8 file, or standard input for "-", into the empty `text`. It drops a byte order mark, and turns
 * Windows line ends into \n. The message names the file. */
bool text_input_read(Buffer *text, const char *path, Error *error);
