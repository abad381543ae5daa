#include "server/id_arrays.h"

#include "base/json.h"
#include "server/request.h"
#include "text/token_list.h"

typedef struct {
    const char *at, *end;
} Cursor;

static inline void skip_space(Cursor *cursor) {
    while (cursor->at < cursor->end && json_is_space(*cursor->at)) cursor->at++;
}

static inline bool take(Cursor *cursor, char byte) {
    skip_space(cursor);
    if (cursor->at == cursor->end || *cursor->at != byte) return false;
    cursor->at++;
    return true;
}

static inline bool take_id(Cursor *cursor, int vocab, int32_t *id) {
    skip_space(cursor);
    const char *start = cursor->at;
    int64_t value = 0;
    for (; cursor->at < cursor->end && *cursor->at >= '0' && *cursor->at <= '9'; cursor->at++) {
        value = 10 * value + (*cursor->at - '0');
        if (value >= vocab) return false;
    }
    *id = (int32_t)value;
    return cursor->at == start + 1 || (cursor->at > start && *start != '0');
}

/* After the opening bracket. */
static bool read_list(IdArrays *arrays, Cursor *cursor) {
    if (arrays->count == MAX_CHOICES) return false;
    RESERVE(arrays->lists, arrays->capacity, arrays->count + 1);
    TokenList *list = &arrays->lists[arrays->count++];
    *list = (TokenList){0};
    Cursor local = *cursor; /* which can stay in registers */
    do {
        int32_t id;
        if (!take_id(&local, arrays->vocab, &id)) return false;
        token_list_push(list, id);
    } while (take(&local, ','));
    *cursor = local;
    return take(cursor, ']');
}

static bool read_prompt(IdArrays *arrays, Cursor *cursor) {
    if (!take(cursor, '[')) return false;
    if (!take(cursor, '[')) return read_list(arrays, cursor);
    while (read_list(arrays, cursor)) {
        if (take(cursor, ']')) return true;
        if (!take(cursor, ',') || !take(cursor, '[')) return false;
    }
    return false;
}

size_t id_arrays_read(void *arrays, const char *text, size_t size) {
    Cursor cursor = {text, text + size};
    id_arrays_clear(arrays);
    if (read_prompt(arrays, &cursor)) return (size_t)(cursor.at - text);
    id_arrays_clear(arrays);
    return 0;
}

void id_arrays_clear(IdArrays *arrays) {
    for (size_t i = 0; i < arrays->count; i++) free(arrays->lists[i].ids);
    free(arrays->lists);
    *arrays = (IdArrays){.vocab = arrays->vocab};
}
