#include "checkpoint/rules.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fnmatch.h>
#include <pcre2.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"

typedef struct {
    MatchKind kind;
    char *text;
    pcre2_code *regex;
    size_t place; /* in Rules.schemes */
} Pattern;

struct Rules {
    Scheme *schemes;
    size_t count, capacity;
    json_t *names; /* exact name to place: such lists run to thousands of entries */
    Pattern *patterns;
    size_t pattern_count, pattern_capacity;
    pcre2_match_data *match;
};

Rules *rules_open(void) {
    Rules *rules = xcalloc(1, sizeof *rules);
    rules->names = json_object();
    rules->match = pcre2_match_data_create(1, NULL);
    CHECK(rules->names && rules->match);
    return rules;
}

static pcre2_code *compile(Config source, const char *text) {
    int code;
    PCRE2_SIZE offset;
    pcre2_code *regex =
        pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED, &code, &offset, NULL);
    if (regex) {
        /* Each of tens of thousands of experts' matrices is matched against it. */
        (void)pcre2_jit_compile(regex, PCRE2_JIT_COMPLETE);
        return regex;
    }
    PCRE2_UCHAR reason[160];
    pcre2_get_error_message(code, reason, sizeof reason);
    config_fail(source, "the module pattern \"%.200s\" is no regular expression (%s); correct it", text,
                (const char *)reason);
    return NULL;
}

void rules_add(Rules *rules, Config source, MatchKind kind, const char *text, Scheme scheme) {
    size_t place = rules->count++;
    RESERVE(rules->schemes, rules->capacity, rules->count);
    rules->schemes[place] = scheme;
    if (kind == MATCH_NAME) {
        if (!json_object_get(rules->names, text))
            json_object_set_new(rules->names, text, json_integer((json_int_t)place));
        return;
    }
    RESERVE(rules->patterns, rules->pattern_capacity, rules->pattern_count + 1);
    rules->patterns[rules->pattern_count++] =
        (Pattern){kind, xstrdup(text), kind == MATCH_REGEX ? compile(source, text) : NULL, place};
}

/* Writes the name under which vLLM holds the module, or "" if it keeps its own. */
static void fused_name(const char *module, char *out, size_t size) {
    static const char *const fusions[][2] = {
        {".experts.", ".experts"}, {".q_proj", ".qkv_proj"},        {".k_proj", ".qkv_proj"},
        {".v_proj", ".qkv_proj"},  {".gate_proj", ".gate_up_proj"}, {".up_proj", ".gate_up_proj"},
    };
    out[0] = 0;
    for (size_t i = 0; i < COUNT_OF(fusions) && !out[0]; i++) {
        const char *part = strstr(module, fusions[i][0]);
        if (part) snprintf(out, size, "%.*s%s", (int)(part - module), module, fusions[i][1]);
    }
}

static bool regex_matches(Rules *rules, const pcre2_code *regex, const char *name) {
    return regex && name[0] &&
           pcre2_match(regex, (PCRE2_SPTR)name, strlen(name), 0, 0, rules->match, NULL) >= 0;
}

static bool matches(Rules *rules, const Pattern *pattern, const char *module, const char *fused, Role role) {
    switch (pattern->kind) {
    case MATCH_PART: return strstr(module, pattern->text);
    case MATCH_GLOB: return fnmatch(pattern->text, module, 0) == 0;
    case MATCH_REGEX:
        return regex_matches(rules, pattern->regex, module) || regex_matches(rules, pattern->regex, fused);
    case MATCH_CLASS: return strcmp(pattern->text, role == ROLE_EMBEDDING ? "Embedding" : "Linear") == 0;
    case MATCH_NAME: break;
    }
    return false;
}

const Scheme *rules_match(Rules *rules, const char *module, Role role) {
    char fused[256];
    fused_name(module, fused, sizeof fused);
    const json_t *named = json_object_get(rules->names, module);
    size_t first = named ? (size_t)json_integer_value(named) : rules->count;
    for (size_t i = 0; i < rules->pattern_count && rules->patterns[i].place < first; i++)
        if (matches(rules, &rules->patterns[i], module, fused, role)) first = rules->patterns[i].place;
    return first < rules->count ? &rules->schemes[first] : NULL;
}

void rules_close(Rules *rules) {
    for (size_t i = 0; i < rules->pattern_count; i++) {
        free(rules->patterns[i].text);
        pcre2_code_free(rules->patterns[i].regex);
    }
    pcre2_match_data_free(rules->match);
    json_decref(rules->names);
    free(rules->patterns);
    free(rules->schemes);
    free(rules);
}
