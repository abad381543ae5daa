#include "cli/chat/own_server.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/machine.h"
#include "base/memory.h"
#include "ranks/processes.h"

#define SOCKET_VARIABLE "NIBBLE_CHAT_SOCKET"

enum { POLL_MICROSECONDS = 20000, STOP_SECONDS = 10 };

static bool make_folder(OwnServer *server, Error *error) {
    const char *base = getenv("TMPDIR");
    bool fits = base && *base && strlen(base) < sizeof server->folder - sizeof "/nibble-XXXXXX";
    snprintf(server->folder, sizeof server->folder, "%s/nibble-XXXXXX", fits ? base : "/tmp");
    if (!mkdtemp(server->folder))
        return error_set(error, "cannot make %s: %s; set TMPDIR", server->folder, strerror(errno));
    snprintf(server->socket_path, sizeof server->socket_path, "%s/socket", server->folder);
    return true;
}

/* In a session of its own, since Ctrl-C is to stop only a reply. */
static bool spawn(OwnServer *server, Error *error) {
    char *path = machine_program_path(), **words = process_words();
    setenv(SOCKET_VARIABLE, server->socket_path, 1);
    unsetenv("VLLM_API_KEY");
    pid_t parent = getpid();
    server->pid = fork();
    if (server->pid == 0) {
        setsid();
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        if (getppid() == parent) execv(path, words);
        _exit(EXIT_FAILURE);
    }
    bool ok = server->pid > 0 || error_set(error, "cannot start the server: %s", strerror(errno));
    free(path);
    free(words);
    return ok;
}

bool own_server_start(OwnServer *server, Client *client, Error *error) {
    if (!client_open(client, "http://localhost", NULL, NULL, error) || !make_folder(server, error) ||
        !spawn(server, error))
        return false;
    http_use_socket(client->http, server->socket_path);
    while (!client_find_model(client, error)) {
        if (waitpid(server->pid, NULL, WNOHANG) != 0) {
            server->pid = 0;
            return error_set(error, "the model did not start");
        }
        usleep(POLL_MICROSECONDS);
    }
    return true;
}

void own_server_abandon(const OwnServer *server) {
    if (!*server->socket_path) return;
    unlink(server->socket_path);
    rmdir(server->folder);
}

void own_server_stop(OwnServer *server) {
    if (server->pid > 0) kill(server->pid, SIGTERM);
    children_end(&server->pid, 1, STOP_SECONDS);
    own_server_abandon(server);
}

static void set_unless_given(Flags *flags, const char *name, const char *text) {
    if (!flags_given(flags, name)) flags_set(flags, name, text);
}

bool own_server_adapt(Flags *flags) {
    static const char *const unused[] = {
        "api-key", "ssl-certfile", "ssl-keyfile", "ssl-keyfile-password", "ssl-ca-certs", "ssl-cert-reqs"};
    const char *socket_path = getenv(SOCKET_VARIABLE);
    if (!socket_path) return false;
    for (size_t i = 0; i < COUNT_OF(unused); i++) flags_set(flags, unused[i], NULL);
    flags_set(flags, "uds", socket_path);
    flags_set(flags, "shutdown-timeout", "0");
    flags_set(flags, "disable-log-stats", "true");
    flags_set(flags, "disable-uvicorn-access-log", "true");
    set_unless_given(flags, "reasoning-parser", "auto");
    set_unless_given(flags, "tool-call-parser", "auto");
    set_unless_given(flags, "max-model-len", "auto");
    return true;
}
