/* Bounds the memory that xgrammar takes on one thread. It has no such limit itself, and some short grammars
 * need memory quadratic in their length: enough for one request to end the server. C++ only. */
#pragma once

/* From now on, `new` on this thread throws once it holds too much, with a message for the client. */
void start_allowance();
