/* Most changes to the bytes of JSON only break its syntax. This mutator mostly changes one value instead. */
#include "base/mix.h"
#include "fuzz.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);

static const char *const ODD_VALUES[] = {
    "null",       "true",
    "false",      "0",
    "1",          "-1",
    "2",          "7",
    "32",         "65536",
    "0.5",        "1e38",
    "1e308",      "[]",
    "{}",         "[[]]",
    "[{}]",       "2147483647",
    "4294967296", "9223372036854775807",
    "\"\"",       "\"a\\u0000b\"",
};

static size_t draw(uint64_t *state, size_t count) { return (*state = mix64(*state + 1)) % count; }

typedef struct {
    json_t *parent, *value;
    const char *key; /* NULL in an array */
    size_t index;
} Place;

/* Walks down at random, so that a long list does not take most of the changes. `root` is not empty. */
static Place choose_place(json_t *root, uint64_t *state) {
    Place place = {.value = root};
    for (size_t count; (count = json_array_size(place.value) + json_object_size(place.value));) {
        place = (Place){.parent = place.value, .index = draw(state, count)};
        void *member = json_object_iter(place.parent);
        for (size_t i = 0; member && i < place.index; i++)
            member = json_object_iter_next(place.parent, member);
        place.key = json_object_iter_key(member);
        place.value = member ? json_object_iter_value(member) : json_array_get(place.parent, place.index);
        if (draw(state, 8) == 0) break;
    }
    return place;
}

/* NULL if the new bytes are not UTF-8. */
static json_t *mutate_text(const char *text, size_t size) {
    size_t room = size + 32;
    uint8_t *bytes = xmalloc(room);
    memcpy(bytes, text, size);
    json_t *string = json_stringn((char *)bytes, LLVMFuzzerMutate(bytes, size, room));
    free(bytes);
    return string;
}

static json_t *mutate_value(json_t *root, const json_t *value, uint64_t *state) {
    size_t way = draw(state, 6);
    uint64_t number = (uint64_t)json_integer_value(value);
    if (way == 0) return json_deep_copy(choose_place(root, state).value);
    if (way > 1 && json_is_string(value))
        return mutate_text(json_string_value(value), json_string_length(value));
    if (way > 1 && json_is_integer(value)) {
        const uint64_t near[] = {number + 1, number - 1, number * 2, number / 2, number + 8, number - 8};
        return json_integer((json_int_t)near[draw(state, COUNT_OF(near))]);
    }
    const char *text = ODD_VALUES[draw(state, COUNT_OF(ODD_VALUES))];
    return read_json(text, strlen(text));
}

static void mutate_tree(json_t *root, uint64_t *state) {
    Place place = choose_place(root, state);
    json_t *value = mutate_value(root, place.value, state);
    size_t way = draw(state, 8);
    if (way == 0) {
        (void)(place.key ? json_object_del(place.parent, place.key)
                         : json_array_remove(place.parent, place.index));
    } else if (way == 1 && place.key) {
        json_t *key = mutate_text(place.key, strlen(place.key));
        json_object_set(place.parent, json_string_value(key), place.value);
        json_decref(key);
    } else if (way == 1) {
        json_array_insert(place.parent, place.index, value);
    } else if (value) {
        (void)(place.key ? json_object_set(place.parent, place.key, value)
                         : json_array_set(place.parent, place.index, value));
    }
    json_decref(value);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    uint64_t state = seed;
    json_t *root = draw(&state, 8) ? json_loadb((char *)data, size, JSON_ALLOW_NUL, NULL) : NULL;
    Buffer text = {0};
    if (json_object_size(root)) {
        mutate_tree(root, &state);
        json_write_value(&(JsonWriter){.out = &text}, NULL, root);
    }
    json_decref(root);
    bool fits = text.size && text.size <= max_size;
    if (fits) memcpy(data, text.data, text.size);
    size = fits ? text.size : LLVMFuzzerMutate(data, size, max_size);
    buffer_free(&text);
    return size;
}
