#include "cli/client/own_server.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/machine.h"
#include "base/memory.h"
#include "cli/flags/api_keys.h"
#include "ranks/processes.h"

#define SOCKET_VARIABLE "NIBBLE_OWN_SOCKET"
#define REFERENCE_VARIABLE "NIBBLE_OWN_REFERENCE"

enum { POLL_MICROSECONDS = 20000, STOP_SECONDS = 10 };

/* For the signal handler too. */
static struct {
    pid_t pid;
    char folder[sizeof((struct sockaddr_un *)0)->sun_path - sizeof "/socket"];
    char socket_path[sizeof((struct sockaddr_un *)0)->sun_path];
} server;

static bool make_folder(Error *error) {
    const char *base = getenv("TMPDIR");
    bool fits = base && *base && strlen(base) < sizeof server.folder - sizeof "/nibble-XXXXXX";
    snprintf(server.folder, sizeof server.folder, "%s/nibble-XXXXXX", fits ? base : "/tmp");
    if (!mkdtemp(server.folder))
        return error_set(error, "cannot make %s: %s; set TMPDIR", server.folder, strerror(errno));
    snprintf(server.socket_path, sizeof server.socket_path, "%s/socket", server.folder);
    return true;
}

/* In a session of its own, since Ctrl-C is to stop only a reply. */
static bool spawn(bool is_reference, Error *error) {
    char *path = machine_program_path(), **words = process_words();
    setenv(SOCKET_VARIABLE, server.socket_path, 1);
    setenv(REFERENCE_VARIABLE, is_reference ? "1" : "", 1);
    pid_t parent = getpid();
    server.pid = fork();
    if (server.pid == 0) {
        setsid();
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        if (getppid() == parent) execv(path, words);
        _exit(EXIT_FAILURE);
    }
    bool ok = server.pid > 0 || error_set(error, "cannot start the server: %s", strerror(errno));
    free(path);
    free(words);
    return ok;
}

/* The socket is private, but the server keeps its keys, since they also guard the ranks' port. */
static bool open_client(Client *client, const Flags *flags, Error *error) {
    json_t *keys = api_keys(flags);
    bool ok =
        client_open(client, "http://localhost", NULL, json_string_value(json_array_get(keys, 0)), error);
    json_decref(keys);
    return ok;
}

bool own_server_start(Client *client, const Flags *flags, bool is_reference, Error *error) {
    if (flags_given(flags, "dry-run"))
        return error_set(error, "--dry-run starts no server to talk to; use it with `nibble serve`");
    if (!open_client(client, flags, error)) return false;
    client->is_own_server = true;
    if (!make_folder(error) || !spawn(is_reference, error)) return false;
    http_use_socket(client->http, server.socket_path);
    while (!client_find_model(client, error)) {
        if (waitpid(server.pid, NULL, WNOHANG) != 0) {
            server.pid = 0;
            return error_set(error, "the model did not start");
        }
        usleep(POLL_MICROSECONDS);
    }
    return true;
}

static void remove_folder(void) {
    if (!*server.socket_path) return;
    unlink(server.socket_path);
    rmdir(server.folder);
}

void own_server_stop(void) {
    if (server.pid > 0) kill(server.pid, SIGTERM);
    children_end(&server.pid, 1, STOP_SECONDS);
    remove_folder();
    memset(&server, 0, sizeof server);
}

void own_server_catch_signals(void (*handler)(int number)) {
    static const int NUMBERS[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
    for (size_t i = 0; i < COUNT_OF(NUMBERS); i++)
        sigaction(NUMBERS[i], &(struct sigaction){.sa_handler = handler}, NULL);
}

void own_server_on_signal(int number) {
    remove_folder();
    signal(number, SIG_DFL);
    raise(number);
}

static void set_unless_given(Flags *flags, const char *name, const char *text) {
    if (!flags_given(flags, name)) flags_set(flags, name, text);
}

/* A reference is not rounded, and takes the flags that describe a checkpoint only if it is the same one. */
static void adapt_to_reference(Flags *flags) {
    static const char *const OF_CHECKPOINT[] = {"revision", "hf-overrides", "tokenizer",
                                                "tokenizer-revision"};
    flags_set(flags, "quantize-on-load", NULL);
    flags_set(flags, "kv-cache-dtype", NULL);
    flags_set(flags, "quantize-activations", "16");
    if (flags_is(flags, "model", flags_text(flags, "reference"))) return;
    for (size_t i = 0; i < COUNT_OF(OF_CHECKPOINT); i++) flags_set(flags, OF_CHECKPOINT[i], NULL);
    flags_set(flags, "model", flags_text(flags, "reference"));
}

bool own_server_is_this(void) { return getenv(SOCKET_VARIABLE) != NULL; }

bool own_server_adapt(Flags *flags) {
    static const char *const unused[] = {"ssl-certfile", "ssl-keyfile", "ssl-keyfile-password",
                                         "ssl-ca-certs", "ssl-cert-reqs"};
    const char *socket_path = getenv(SOCKET_VARIABLE);
    if (!socket_path) return false;
    for (size_t i = 0; i < COUNT_OF(unused); i++) flags_set(flags, unused[i], NULL);
    flags_set(flags, "uds", socket_path);
    flags_set(flags, "shutdown-timeout", "0");
    flags_set(flags, "disable-log-stats", "true");
    flags_set(flags, "disable-uvicorn-access-log", "true");
    set_unless_given(flags, "max-model-len", "auto");
    if (flags_has(flags, "system-prompt")) {
        set_unless_given(flags, "reasoning-parser", "auto");
        set_unless_given(flags, "tool-call-parser", "auto");
    }
    const char *reference = getenv(REFERENCE_VARIABLE);
    if (reference && *reference && flags_has(flags, "reference")) adapt_to_reference(flags);
    return true;
}
