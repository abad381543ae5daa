/* Picks the sub-command. Exit status: 0 done, 1 failed, 2 the command line is wrong. */
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "cli/commands.h"
#include "cli/flag_table.h"
#include "cli/runtime.h"
#include "ranks/processes.h"

enum { EXIT_USAGE = 2 };

typedef bool Run(const Flags *flags, Error *error);

typedef struct {
    const char *word, *second_word; /* the second may be NULL */
    Command command;
    Run *run;
    const char *summary, *example;
} SubCommand;

static const SubCommand SUB_COMMANDS[] = {
    {"serve", NULL, COMMAND_SERVE, serve_run, "Serve a model over the OpenAI API, with vLLM's flags",
     "nibble serve cyankiwi/GLM-4.7-Flash-AWQ-4bit --max-model-len 65536 --port 8000"},
    {"inspect", NULL, COMMAND_SERVE | COMMAND_INSPECT, inspect_run,
     "Show a model's formats, kernels, memory and top speed",
     "nibble inspect ./my-model -tp 4 --gpu-memory 96G"},
    {"check", NULL, COMMAND_SERVE, check_run, "Test a model's kernels on this machine, and time them",
     "nibble check ./my-model -tp 4"},
    {"bench", "kernels", COMMAND_BENCH_KERNELS, bench_kernels_run, "Time the GPU's matrix kernels",
     "nibble bench kernels --csv times.csv"},
    {"bench", "serve", COMMAND_BENCH_SERVE, bench_serve_run, "Load any OpenAI-compatible server, and time it",
     "nibble bench serve --base-url http://127.0.0.1:8000 --input-len 1024 --streams 1,32"},
    {"bench", NULL, COMMAND_BENCH, bench_run, "Measure a model's prefill and decode speed",
     "nibble bench ./my-model --input-len 512,8192 --output-len 128 --streams 1,16"},
};

static void print_usage(FILE *out) {
    fputs("Usage: nibble COMMAND MODEL [FLAGS]\n"
          "MODEL is a folder or a Hugging Face id.\n",
          out);
    for (size_t i = 0; i < COUNT_OF(SUB_COMMANDS); i++)
        fprintf(out, "\n%s:\n  %s\n", SUB_COMMANDS[i].summary, SUB_COMMANDS[i].example);
    fputs("\n`nibble COMMAND --help` lists a command's flags; `nibble --version` prints the version.\n", out);
}

/* Every rank has the same command, but only rank 0 carries it out, and only if this is no dry run. */
static Run *choose_part(const SubCommand *sub, const Flags *flags) {
    if (sub->run != serve_run && sub->run != bench_run) return sub->run;
    if (sub->run == serve_run && flags_given(flags, "dry-run")) return runtime_dry_run;
    bool follows = flags_int(flags, "node-rank") > 0 || process_local_rank() != 0;
    return follows ? runtime_follow : sub->run;
}

static int run(const SubCommand *sub, int count, const char *const *args) {
    Error error;
    Flags *flags = flags_parse(sub->command, count, args, &error);
    int status = flags ? EXIT_SUCCESS : EXIT_USAGE;
    if (flags && flags_bool(flags, "help")) {
        printf("%s:\n  %s\n", sub->summary, sub->example);
        flag_print_help(sub->command, stdout);
        if (sub->command & (COMMAND_SERVE | COMMAND_BENCH))
            puts("\nvLLM's flags about Python internals are accepted; those for missing features are "
                 "refused.");
    } else if (flags && !choose_part(sub, flags)(flags, &error)) {
        status = EXIT_FAILURE;
    }
    if (status != EXIT_SUCCESS) log_error("%s", error.message);
    flags_free(flags);
    return status;
}

int main(int argc, char **argv) {
    if (process_local_rank() > 0) log_only_trouble();
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0) {
        print_usage(stdout);
        return EXIT_SUCCESS;
    }
    if (strcmp(argv[1], "--version") == 0 || strcmp(argv[1], "-v") == 0) {
        puts("nibble " NIBBLE_VERSION);
        return EXIT_SUCCESS;
    }
    for (const SubCommand *sub = SUB_COMMANDS; sub < SUB_COMMANDS + COUNT_OF(SUB_COMMANDS); sub++) {
        int taken = sub->second_word ? 3 : 2;
        if (strcmp(argv[1], sub->word) == 0 &&
            (taken == 2 || (argc > 2 && strcmp(argv[2], sub->second_word) == 0)))
            return run(sub, argc - taken, (const char *const *)argv + taken);
    }
    log_error("unknown command '%s'; `nibble --help` lists the commands", argv[1]);
    return EXIT_USAGE;
}
