/* Shows the logits of drafts, which no reply does. Takes the flags of `nibble serve`, and from standard input
 * the number of tokens to generate and then the prompt's. Decodes greedily, and prints a line for each draft:
 * its index and its logits. */
#include <poll.h>
#include <stdio.h>

#include "base/memory.h"
#include "cli/commands.h"
#include "cli/runtime/runtime.h"

enum { MOST_NUMBERS = 4096 };

static void print_logits(void *context, int op_index, const float *logits, int rows) {
    const Program *program = context;
    if (op_index < program->op_count) return;
    CHECK(rows == 1);
    printf("%d", op_index - program->op_count);
    for (int i = 0; i < program->vocab; i++) printf(" %.5f", logits[i]);
    putchar('\n');
}

static bool generate(Runtime *runtime, Error *error) {
    static int32_t numbers[MOST_NUMBERS];
    int count = 0;
    for (char word[16]; count < MOST_NUMBERS && scanf("%15s", word) == 1;)
        numbers[count++] = (int32_t)strtol(word, NULL, 10);
    SequenceOptions options = {.prompt = numbers + 1,
                               .prompt_count = count - 1,
                               .max_tokens = numbers[0],
                               .sampling = {.top_p = 1, .repetition_penalty = 1}};
    if (!engine_submit(runtime->engine, &options, error)) return false;
    for (;;) {
        poll(&(struct pollfd){.fd = engine_event_fd(runtime->engine), .events = POLLIN}, 1, -1);
        const Event *events;
        size_t taken = engine_take_events(runtime->engine, &events);
        if (!taken || events[taken - 1].kind != EVENT_FINISH) continue;
        return events[taken - 1].reason != FINISH_ERROR || error_set(error, "%s", events[taken - 1].message);
    }
}

int main(int argc, char **argv) {
    Error error;
    Runtime runtime = {0};
    Flags *flags = flags_parse(COMMAND_SERVE, argc - 1, (const char *const *)argv + 1, &error);
    bool ok = flags && runtime_open(&runtime, flags, &error);
    if (ok) {
        runtime.device.backend->tap = print_logits;
        runtime.device.backend->tap_context = (void *)model_program(runtime.model);
        ok = runtime_load(&runtime, &(LoadOptions){0}, &error) && generate(&runtime, &error);
    }
    if (!ok) fprintf(stderr, "%s\n", error.message);
    runtime_close(&runtime, ok ? NULL : &error);
    flags_free(flags);
    return !ok;
}
