/* Picks the sub-command. Exit status: 0 done, 1 failed, 2 the command line is wrong. */
#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "cli/client/own_server.h"
#include "cli/commands.h"
#include "cli/flags/help.h"
#include "cli/flags/spelling.h"
#include "cli/runtime/runtime.h"
#include "ranks/processes.h"

enum { EXIT_USAGE = 2 };

typedef bool Run(const Flags *flags, Error *error);

typedef struct {
    Run *run;
    Topic help;
} SubCommand;

static const SubCommand SUB_COMMANDS[] = {
    {serve_run,
     {"serve", "MODEL", COMMAND_SERVE, "Serve a model over HTTP, with vLLM's flags and routes",
      .examples = {"cyankiwi/GLM-4.7-Flash-AWQ-4bit --max-model-len 65536",
                   "./my-model -tp 4 --host 0.0.0.0 --api-key sesame"},
      .usual = {"host", "port", "api-key", "served-model-name", "max-model-len", "gpu-memory-utilization",
                "tensor-parallel-size", "spec-method", "tool-call-parser", "config"}}},
    {chat_run,
     {"chat", "MODEL_OR_URL", COMMAND_SERVE | COMMAND_CHAT,
      "Talk to a model, or to any OpenAI-compatible server",
      .examples = {"HuggingFaceTB/SmolLM2-135M-Instruct",
                   "http://127.0.0.1:8000 --system-prompt 'Be brief.'"},
      .usual = {"system-prompt", "max-tokens", "temperature", "think", "model-name",
                "default-chat-template-kwargs", "max-model-len", "tensor-parallel-size"}}},
    {perplexity_run,
     {"perplexity", "MODEL_OR_URL", COMMAND_SERVE | COMMAND_PERPLEXITY,
      "Score a text, and compare with another model or server",
      .examples = {"./my-model --text book.txt --reference localhost:8000",
                   "./m --text book.txt --kv-cache-dtype fp8 --reference ./m"},
      .usual = {"text", "reference", "context-len", "max-tokens", "json", "quantize-on-load",
                "kv-cache-dtype"}}},
    {inspect_run,
     {"inspect", "MODEL", COMMAND_SERVE | COMMAND_INSPECT,
      "Show a model's formats, kernels, memory and top speed",
      .examples = {"./my-model -tp 4 --gpu-memory 96G", "./my-model --kv-cache-dtype fp8 --json"},
      .usual = {"gpu-memory", "gpu-bandwidth", "json", "tensor-parallel-size", "kv-cache-dtype",
                "spec-method"}}},
    {check_run,
     {"check", "MODEL", COMMAND_SERVE, "Test a model's kernels on this machine, and time them",
      .examples = {"./my-model", "./my-model -tp 4 --spec-method mtp"},
      .usual = {"device", "kernel", "tensor-parallel-size", "kv-cache-dtype", "spec-method"}}},
    {bench_run,
     {"bench", "MODEL", COMMAND_BENCH, "Measure a model's prefill and decode speed",
      .examples = {"./my-model --input-len 512,8192 --streams 1,16"},
      .usual = {"input-len", "output-len", "streams", "json", "baseline", "breakdown", "load-format"}}},
    {bench_serve_run,
     {"bench serve", "", COMMAND_BENCH_SERVE, "Load any OpenAI-compatible server, and time it",
      .examples = {"--base-url http://127.0.0.1:8000 --streams 1,32"},
      .usual = {"base-url", "model", "api-key", "input-len", "output-len", "streams", "rounds", "json"}}},
    {bench_suite_run,
     {"bench suite", "", COMMAND_BENCH_SUITE, "Time any such server on long contexts, turns and agents",
      .examples = {"--base-url http://127.0.0.1:8000 --csv times.csv",
                   "--decode 1,8,32x1K,32K --turn 200x100K"},
      .usual = {"base-url", "decode", "step", "prefill", "turn", "agents", "only", "csv"}}},
    {bench_kernels_run,
     {"bench kernels", "", COMMAND_BENCH_KERNELS, "Time the GPU's matrix kernels",
      .examples = {"--csv times.csv"}, .usual = {"csv", "only", "sweep", "kernel"}}},
};

#define FOR_EACH_COMMAND(sub)                                                                                \
    for (const SubCommand *sub = SUB_COMMANDS; sub < SUB_COMMANDS + COUNT_OF(SUB_COMMANDS); sub++)

static void print_usage(FILE *out) {
    fputs("Usage: nibble COMMAND [MODEL] [FLAGS]\n"
          "MODEL is a folder or a Hugging Face id.\n\n",
          out);
    FOR_EACH_COMMAND(sub) fprintf(out, "  %-14s %s\n", sub->help.name, sub->help.summary);
    fputs("\nFor example:\n", out);
    FOR_EACH_COMMAND(sub) {
        if (*sub->help.argument) fprintf(out, "  nibble %s %s\n", sub->help.name, sub->help.examples[0]);
    }
    fputs("\n`nibble COMMAND --help` says more, and `nibble --version` gives the version.\n", out);
}

/* Every rank has the same command, but only rank 0 carries it out, and only if this is no dry run. */
static Run *choose_part(Run *own, const Flags *flags) {
    if (own != serve_run && own != bench_run) return own;
    if (own == serve_run && flags_given(flags, "dry-run")) return runtime_dry_run;
    bool follows = flags_int(flags, "node-rank") > 0 || process_local_rank() != 0;
    return follows ? runtime_follow : own;
}

static int run(const SubCommand *sub, int count, const char *const *args) {
    for (int i = 0; i < count; i++) {
        const char *subject = help_subject(args[i]);
        if (subject) return help_print(&sub->help, subject) ? EXIT_SUCCESS : EXIT_USAGE;
    }
    Error error;
    Flags *flags = flags_parse(sub->help.command, count, args, &error);
    Run *own = sub->run;
    if (flags && sub->help.command & COMMAND_TARGETS && own_server_is_this()) own = serve_run;
    int status = !flags ? EXIT_USAGE : choose_part(own, flags)(flags, &error) ? EXIT_SUCCESS : EXIT_FAILURE;
    if (status != EXIT_SUCCESS) log_error("%s", error.message);
    flags_free(flags);
    return status;
}

static const SubCommand *find_command(const char *name) {
    FOR_EACH_COMMAND(sub) {
        if (strcmp(name, sub->help.name) == 0) return sub;
    }
    return NULL;
}

static int refuse_command(const char *typed) {
    Guess guess = {.typed = typed};
    FOR_EACH_COMMAND(sub) guess_offer(&guess, sub->help.name);
    if (*guess.nearest)
        log_error("unknown command '%s'; did you mean %s?", typed, guess.nearest);
    else
        log_error("unknown command '%s'; `nibble --help` lists the commands", typed);
    return EXIT_USAGE;
}

int main(int argc, char **argv) {
    if (process_local_rank() > 0) log_only_trouble();
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    bool helps = strcmp(argv[1], "help") == 0;
    if (helps && argc > 2 && !help_subject(argv[2])) {
        argc--, argv++;
    } else if (helps || help_subject(argv[1])) {
        print_usage(stdout);
        return EXIT_SUCCESS;
    }
    if (strcmp(argv[1], "--version") == 0 || strcmp(argv[1], "-v") == 0) {
        puts("nibble " NIBBLE_VERSION);
        return EXIT_SUCCESS;
    }
    char two_words[LONGEST_NAME];
    snprintf(two_words, sizeof two_words, "%s %s", argv[1], argc > 2 ? argv[2] : "");
    const SubCommand *sub = find_command(two_words);
    int taken = sub ? 3 : 2;
    if (!sub) sub = find_command(argv[1]);
    if (!sub) return refuse_command(argv[1]);
    if (helps) return run(sub, 1, (const char *const[]){"--help"});
    return run(sub, argc - taken, (const char *const *)argv + taken);
}
