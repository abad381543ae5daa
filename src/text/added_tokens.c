#include "text/added_tokens.h"

#include <string.h>
#include <utf8proc.h>

#include "base/log.h"
#include "base/memory.h"
#include "text/nfc.h"

/* The size of the white space character that starts `text`, or 0. */
static size_t space_size(const char *text, size_t size) {
    int32_t point;
    utf8proc_ssize_t length = utf8proc_iterate((const uint8_t *)text, MIN(size, 4), &point);
    if (length <= 0) return 0;
    utf8proc_category_t category = utf8proc_category(point);
    bool separator = category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
    return separator || (point >= '\t' && point <= '\r') || point == 0x85 ? length : 0;
}

static bool is_normalized(const json_t *token) {
    return json_object_get(token, "normalized") ? json_member_is_true(token, "normalized")
                                                : !json_member_is_true(token, "special");
}

/* Keeps one entry for each content, in the order of first mention. A later mention replaces the flags, but a
 * token that was special stays so. */
static bool merge_mentions(const json_t *list, json_t *merged, Error *error) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *mention = json_array_get(list, i);
        const char *content = json_string_value(json_object_get(mention, "content"));
        if (!content) return error_set(error, "an added token has no text in 'content'");
        if (!*content) continue;
        const json_t *earlier = json_object_get(merged, content);
        json_t *token = json_deep_copy(mention);
        json_object_set_new(token, "normalized", json_boolean(is_normalized(mention)));
        if (json_member_is_true(earlier, "special")) json_object_set_new(token, "special", json_true());
        json_object_set_new(merged, content, token);
    }
    return true;
}

/* As in the tokenizers library, a new token takes the next id, whatever id its file states. */
static bool add_token(AddedTokens *added, int32_t index, const json_t *token, const Buffer *text,
                      Vocabulary *vocabulary, int32_t *next_id, Error *error) {
    const char *content = json_string_value(json_object_get(token, "content"));
    if (json_member_is_true(token, "single_word"))
        return error_set(error, "the option 'single_word' of the added token '%s' is not supported", content);
    int32_t id = vocabulary_find_spelling(vocabulary, content, strlen(content));
    if (id == NO_TOKEN) {
        id = (*next_id)++;
        if (!vocabulary_set(vocabulary, id, text->data, text->size))
            return error_set(error, "the added token '%s' would get the id %d, which is taken", content, id);
    }
    const json_t *stated = json_object_get(token, "id");
    if (stated && json_integer_value(stated) != id)
        log_warning("the added token '%s' is listed as %lld but gets the id %d, as in transformers", content,
                    (long long)json_integer_value(stated), id);

    vocabulary->tokens[id].special = json_member_is_true(token, "special");
    added->tokens[index] =
        (AddedToken){id, json_member_is_true(token, "lstrip"), json_member_is_true(token, "rstrip")};
    added->strips |= json_member_is_true(token, "lstrip") || json_member_is_true(token, "rstrip");
    trie_add(json_member_is_true(token, "normalized") ? &added->normalized : &added->raw, text->data,
             text->size, index);
    return true;
}

/* The tokenizers library lets these two overlap, and then encodes the same spaces twice. */
static bool check_overlap(json_t *merged, Error *error) {
    const char *content, *stripping[2] = {0}, *spaced[2] = {0};
    json_t *token;
    json_object_foreach(merged, content, token) {
        bool pass = json_member_is_true(token, "normalized");
        if (json_member_is_true(token, "rstrip")) stripping[pass] = content;
        if (space_size(content, strlen(content))) spaced[pass] = content;
        if (stripping[pass] && spaced[pass])
            return error_set(error,
                             "'rstrip' on the added token '%s' is not supported beside the added token "
                             "'%s', which starts with white space",
                             stripping[pass], spaced[pass]);
    }
    return true;
}

bool added_tokens_read(AddedTokens *added, const json_t *list, bool nfc, Vocabulary *vocabulary,
                       Error *error) {
    json_t *merged = json_object(), *token;
    bool ok = merge_mentions(list, merged, error) && check_overlap(merged, error);
    added->tokens = xcalloc(json_object_size(merged) + 1, sizeof(AddedToken));
    int32_t index = 0, next_id = vocabulary->model_count;
    const char *content;
    json_object_foreach(merged, content, token) {
        Buffer text = {0};
        if (nfc && json_member_is_true(token, "normalized"))
            nfc_append(&text, content, strlen(content));
        else
            buffer_puts(&text, content);
        ok = ok && add_token(added, index++, token, &text, vocabulary, &next_id, error);
        buffer_free(&text);
    }
    json_decref(merged);
    return ok;
}

void added_tokens_free(AddedTokens *added) {
    free(added->tokens);
    free(added->raw.nodes);
    free(added->normalized.nodes);
}

static size_t skip_spaces_back(const char *text, size_t from, size_t at) {
    while (at > from) {
        size_t previous = at - 1;
        while ((text[previous] & 0xC0) == 0x80) previous--;
        if (!space_size(text + previous, at - previous)) break;
        at = previous;
    }
    return at;
}

static bool is_allowed(const TokenGuard *guard, int32_t id, size_t start, size_t length) {
    if (!guard) return true;
    uint8_t least = UINT8_MAX;
    for (size_t at = start; at < start + length; at++) least = MIN(least, guard->trust[at]);
    return guard->allows(guard->context, id, least);
}

/* The first byte from `at` on that some token starts with; or else the last. Few bytes are such, so they are
 * tested four at a time. */
static size_t skip_to_start(const Trie *trie, const uint8_t *text, size_t size, size_t at) {
    const int32_t *first = trie->first;
    while (at + 4 < size &&
           !(first[text[at]] | first[text[at + 1]] | first[text[at + 2]] | first[text[at + 3]]))
        at += 4;
    while (at + 1 < size && !first[text[at]]) at++;
    return at;
}

int32_t added_tokens_next(const AddedTokens *added, const Trie *trie, const TokenGuard *guard,
                          const char *text, size_t size, size_t from, size_t *start, size_t *end) {
    for (size_t at = from, length = 0; trie->count && at < size; at++) {
        at = skip_to_start(trie, (const uint8_t *)text, size, at);
        int32_t index = trie_longest(trie, text + at, size - at, &length);
        if (index == TRIE_NO_VALUE) continue;
        const AddedToken *token = &added->tokens[index];
        if (!is_allowed(guard, token->id, at, length)) continue;
        *start = token->lstrip ? skip_spaces_back(text, from, at) : at;
        *end = at + length;
        while (token->rstrip && (length = space_size(text + *end, size - *end))) *end += length;
        return token->id;
    }
    *start = *end = size;
    return NO_TOKEN;
}

int32_t added_tokens_find(const AddedTokens *added, const char *content) {
    size_t size = strlen(content), length = 0;
    for (int pass = 0; pass < 2; pass++) {
        int32_t index = trie_longest(pass ? &added->normalized : &added->raw, content, size, &length);
        if (index != TRIE_NO_VALUE && length == size) return added->tokens[index].id;
    }
    return NO_TOKEN;
}
