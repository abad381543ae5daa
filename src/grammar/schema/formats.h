#pragma once

/* The regex for the whole of a string of this `format`; or NULL for one that is only an annotation. */
const char *format_pattern(const char *name);
