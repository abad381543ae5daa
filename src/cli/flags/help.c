#include "cli/flags/help.h"

#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "cli/flags/flag_table.h"

enum { INDENT = 31, COLUMNS = 79 };

const char *help_subject(const char *word) {
    if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) return "";
    return strncmp(word, "--help=", strlen("--help=")) == 0 ? word + strlen("--help=") : NULL;
}

/* Goes on from `column`, in lines that start at INDENT. */
static void print_wrapped(const char *text, int column) {
    while (*text) {
        int size = (int)strcspn(text, " ");
        if (column > INDENT && column + 1 + size > COLUMNS) column = 0, putchar('\n');
        column += printf("%*s%.*s", MAX(INDENT + 1 - column, 1), "", size, text);
        text += size + (text[size] == ' ');
    }
    putchar('\n');
}

static void print_flag(const Flag *flag) {
    static const char *const values[] = {
        [FLAG_BOOL] = "",          [FLAG_INT] = " N",      [FLAG_REAL] = " X",   [FLAG_TEXT] = " TEXT",
        [FLAG_TEXTS] = " TEXT...", [FLAG_INTS] = " N,...", [FLAG_JSON] = " JSON"};
    /* A switch that is on by default is shown in the form that changes something. */
    bool on = flag->type == FLAG_BOOL && flag->fallback;
    int column = printf("  --%s%s", on ? "no-" : "", flag->name);
    if (flag->alias) column += printf(", -%s", flag->alias);
    column += printf("%s", values[flag->type]);
    if (column > INDENT + 1) column = 0, putchar('\n');
    char *text =
        flag->fallback && !on ? xasprintf("%s [%s]", flag->help, flag->fallback) : xstrdup(flag->help);
    print_wrapped(text, column);
    free(text);
}

static void print_short_form(const Topic *topic) {
    printf("Usage: nibble %s %s%s[FLAGS]\n%s.\n\n", topic->name, topic->argument, *topic->argument ? " " : "",
           topic->summary);
    for (size_t i = 0; i < COUNT_OF(topic->examples) && topic->examples[i]; i++)
        printf("  nibble %s %s\n", topic->name, topic->examples[i]);
    putchar('\n');
    for (const char *const *name = topic->usual; *name; name++) {
        FOR_EACH_FLAG(topic->command, group, flag) {
            if (strcmp(flag->name, *name) == 0) print_flag(flag);
        }
    }
    puts("\n--help=all lists every flag, and --help=WORD those that mention a word.");
}

static int print_matches(Command command, const char *word) {
    const FlagGroup *shown = NULL;
    int count = 0;
    FOR_EACH_FLAG(command, group, flag) {
        if (!group->title || !flag->help) continue;
        if (!strcasestr(flag->name, word) && !strcasestr(flag->help, word) && !strcasestr(group->title, word))
            continue;
        if (shown != group) printf("%s%s:\n", shown ? "\n" : "", group->title);
        shown = group, count++;
        print_flag(flag);
    }
    return count;
}

bool help_print(const Topic *topic, const char *subject) {
    if (!*subject) {
        print_short_form(topic);
        return true;
    }
    bool all = strcmp(subject, "all") == 0;
    char *word = xstrdup(all ? "" : subject + strspn(subject, "-"));
    for (char *at = word; (at = strchr(at, '_'));) *at = '-';
    int count = print_matches(topic->command, word);
    free(word);
    if (all && topic->command & (COMMAND_SERVE | COMMAND_BENCH))
        puts("\nvLLM's flags about Python internals are accepted without effect.\nThose for missing features "
             "are refused.");
    if (!count) log_error("no flag mentions '%s'; --help=all lists them all", subject);
    return count > 0;
}
