/* The server that a command such as `nibble chat MODEL` starts for itself: a child with the same command
 * line, on a Unix socket in a private folder. So the command takes the same path as any client. Main thread
 * only. */
#pragma once

#include "cli/client/client.h"

/* Starts it for the model or for --reference, opens `client`, and waits until it answers. Stop it after a
 * failure too, and before the next starts. */
bool own_server_start(Client *client, const Flags *flags, bool is_reference, Error *error);
void own_server_stop(void);

/* Calls `handler` for the signals that end a command. It must end with own_server_on_signal, or return. */
void own_server_catch_signals(void (*handler)(int number));

/* Removes the folder, and ends the process by that signal. The server notices that end by itself. */
void own_server_on_signal(int number);

/* Whether this process is that server, or one of its ranks. */
bool own_server_is_this(void);

/* If it is, turns the command's flags into its own and is true. */
bool own_server_adapt(Flags *flags);
