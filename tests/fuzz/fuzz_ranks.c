/* What one rank sends another: the input as a handshake, and as the stream of rank 0's orders. */
#include "fuzz.h"
#include "ranks/handshake.h"
#include "ranks/mirror.h"
#include "ranks/wire.h"

enum { RANKS = 4, VOCAB = 40, SLOTS = 3, ROWS = 8, TOP = 2, PAGES = 9, PAGE_TOKENS = 4 };
enum { HOST_PAGES = 5, DISK_PAGES = 7 };
enum { SLOT_TOKENS = 13, POSITIONS = SLOT_TOKENS + 3 /* with one draft */ };

static Buffer stream;
static size_t mask_bytes;
static bool has_followed_masks;

/* The linker puts these in the place of the team's functions, which would need sockets and a thread. */
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
bool __wrap_team_receive(Team *team, int rank, Buffer *message) {
    (void)team, (void)rank;
    uint32_t kind;
    buffer_free(message); /* so that a sanitizer sees reads past this message */
    return message_take(&stream, &kind, message);
}

void __wrap_team_advance(Team *team) { (void)team; }

void __wrap_team_exchange(Team *team, const void *own, size_t bytes, void *all) {
    (void)team;
    for (int rank = 0; rank < RANKS; rank++) memcpy((char *)all + rank * bytes, own, bytes);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static void touch(const void *records, int count, size_t size) {
    CHECK(count >= 0);
    if (count) free(xmemdup(records, count * size));
}

static bool load(Backend *backend, const Program *program, const Limits *limits, Plan *plan, Error *error) {
    (void)backend, (void)program;
    *plan = (Plan){{SLOT_TOKENS, SLOTS, ROWS, TOP, .drafts = 1},
                   .page_tokens = PAGE_TOKENS,
                   .page_count = PAGES,
                   .snapshot_pages = 1,
                   .tiers = {.host_pages = HOST_PAGES, .disk_pages = DISK_PAGES}};
    return limits->max_len > 0 || error_set(error, "no room");
}

static void use(int64_t index, int64_t count) { CHECK(index >= 0 && index < count); }

static void use_tokens(const Step *step, int64_t at, int count, int64_t stride) {
    CHECK(count >= 0);
    for (int i = 0; i < count; i++) {
        use(at + i * stride + stride - 1, step->word_count);
        use(step->words[at + i * stride], VOCAB);
    }
}

/* Takes each index where a back end would. */
static void submit(Backend *backend, const Step *step) {
    (void)backend;
    touch(step->words, step->word_count, sizeof(int32_t));
    for (int i = 0; i < step->admission_count; i++) {
        Admission admission = step->admissions[i];
        use(admission.slot, SLOTS), use(admission.token_count - 1L, SLOT_TOKENS);
        use_tokens(step, admission.tokens_at, admission.token_count, 1);
        use_tokens(step, admission.biases_at, admission.bias_count, 2);
        use_tokens(step, admission.bans_at, admission.ban_count, 1);
    }
    for (int i = 0; i < step->page_count; i++) {
        PageUpdate update = step->pages[i];
        use(update.slot, SLOTS), use(update.group, 1), use(update.index, POSITIONS / PAGE_TOKENS),
            use(update.page, PAGES);
    }
    for (int i = 0; i < step->copy_count; i++) {
        Copy copy = step->copies[i];
        use(copy.id, MAX_COPIES), use(copy.kind, COPY_KINDS),
            use(copy.key.group == SNAPSHOT_GROUP ? 0 : copy.key.group, 1);
        use(copy.page, PAGES), use(copy.host_page, HOST_PAGES), use(copy.disk_page, DISK_PAGES);
    }
    for (int i = 0; i < step->state_copy_count; i++) {
        StateCopy copy = step->state_copies[i];
        use(copy.slot, SLOTS), use(copy.pages_at, step->word_count), use(step->words[copy.pages_at], PAGES);
    }
    for (int i = 0, row = 0; i < step->entry_count; row += step->entries[i++].rows) {
        Entry entry = step->entries[i];
        use(entry.slot, SLOTS), use(entry.rows - 1L, ROWS - row),
            use(entry.position, POSITIONS - entry.rows + 1);
        use(entry.scored, entry.rows + 1), use(entry.top + 1L, TOP + 2);
        if (entry.mask >= 0) use(entry.mask + (i < step->verifying_count ? 1L : 0), step->mask_count);
    }
    mask_bytes = sizeof(uint32_t) * step->mask_count * mask_words(VOCAB);
}

static void supply_masks(Backend *backend, const uint32_t *masks) {
    (void)backend;
    touch(masks, mask_bytes > 0, mask_bytes);
    /* Once, for test_replay.py: a seed that no longer fits the structs would be refused unnoticed. */
    if (mask_bytes && !has_followed_masks) {
        fputs("A step got as far as its masks\n", stderr);
        has_followed_masks = true;
    }
}

static bool wait_for_step(Backend *backend, StepResult *result, Error *error) {
    (void)backend, (void)error;
    *result = (StepResult){0};
    return true;
}

static void follow(const uint8_t *data, size_t size) {
    Backend backend = {.load = load, .submit = submit, .supply_masks = supply_masks, .wait = wait_for_step};
    Program program = {.vocab = VOCAB, .cache_groups = 1, .rank = 1, .ranks = RANKS};
    Error error = {""};
    mask_bytes = 0;
    buffer_append(&stream, data, size);
    CHECK(mirror_follow(NULL, &backend, (Holding){.program = &program}, &error) || error.message[0]);
    buffer_free(&stream);
}

/* No input may pass without the key. With it, only a free place may be taken. */
static void shake_hands(const uint8_t *data, size_t size) {
    static const Challenge challenge;
    const char *key = "sesame";
    const Keys keys = {&key, 1};
    const Place place = {.ranks = RANKS, .local_ranks = 2};
    const bool joined[RANKS] = {true, true};
    Answer answer = {0};
    Decision decision = {0};
    Error error;
    memcpy(&answer, data, MIN(size, sizeof answer));
    memcpy(&decision, data, MIN(size, sizeof decision));
    (void)challenge_is_ours(&answer.own);
    CHECK(decide(&challenge, &answer, place, joined, keys).refusal[0]);
    CHECK(!decision_admits(&decision, &challenge, &answer, keys, &error));

    Place claimed = {.rank = answer.rank, .ranks = answer.ranks, .local_ranks = answer.local_ranks};
    answer = answer_new(&challenge, claimed, keys);
    decision = decide(&challenge, &answer, place, joined, keys);
    CHECK(decision_admits(&decision, &challenge, &answer, keys, &error) ==
          (claimed.ranks == RANKS && claimed.local_ranks == 2 && (claimed.rank == 2 || claimed.rank == 3)));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    shake_hands(data, size);
    follow(data, size);
    return 0;
}
