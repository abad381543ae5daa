#include "ranks/mirror.h"

#include <string.h>

#include "backend/step_check.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/mix.h"

typedef enum {
    ORDER_LOAD,
    ORDER_SUBMIT,
    ORDER_MASKS,
    ORDER_WAIT,
    ORDER_START_PROFILE,
    ORDER_END_PROFILE
} OrderKind;

/* An order's records follow it. */
typedef struct {
    OrderKind kind;
    union {
        Limits limits;
        Step step;       /* only its counts are sent */
        uint64_t digest; /* of all tokens before the awaited step */
    };
} Order;

typedef struct {
    Backend backend;
    Backend *own;
    Team *team;
    int ranks;
    Patience patience;
    Buffer message;
    size_t words_per_mask, mask_bytes; /* the second, of the last step's masks */
    uint64_t digest;
} Leader;

static uint64_t digest_tokens(uint64_t digest, const StepResult *result) {
    for (int i = 0; i < result->score_count; i++) digest = mix64(digest + (uint32_t)result->scores[i].token);
    return digest;
}

static bool step_has_bytes(const Step *step, size_t bytes) {
    if ((step->admission_count | step->page_count | step->entry_count | step->word_count | step->mask_count) <
        0)
        return false;
    return bytes == step->admission_count * sizeof(Admission) + step->page_count * sizeof(PageUpdate) +
                        step->entry_count * sizeof(Entry) + step->word_count * sizeof(int32_t);
}

static int fewest_pages(Team *team, int ranks, const Plan *plan) {
    int counts[MAX_RANKS], fewest = plan->page_count;
    team_exchange(team, &plan->page_count, sizeof(int), counts);
    for (int rank = 0; rank < ranks; rank++) fewest = MIN(fewest, counts[rank]);
    return fewest;
}

static void add_bytes(Leader *leader, const void *bytes, size_t count) {
    if (count) buffer_append(&leader->message, bytes, count);
}

static void send_message(Leader *leader) {
    team_send(leader->team, leader->message.data, leader->message.size);
    buffer_truncate(&leader->message, 0);
}

static void send_order(Leader *leader, Order order) {
    add_bytes(leader, &order, sizeof order);
    send_message(leader);
}

/* Every call that drives the device is timed, since any of them may block once the device hangs. */
static void start_timing(const Leader *leader) {
    team_time(leader->team,
              (Activity){leader->patience.step_seconds, "a step",
                         "if its device is only slow, raise --distributed-timeout-seconds", false});
}

static void stop_timing(const Leader *leader) {
    team_advance(leader->team);
    team_time(leader->team, (Activity){0});
}

static bool load(Backend *backend, const Program *program, const Limits *limits, Plan *plan, Error *error) {
    Leader *leader = (Leader *)backend;
    leader->words_per_mask = mask_words(program->vocab);
    send_order(leader, (Order){ORDER_LOAD, .limits = *limits});
    if (!leader->own->load(leader->own, program, limits, plan, error)) return false;
    team_time(leader->team,
              (Activity){leader->patience.load_seconds, "loading its weights",
                         "if its disk is only slow, raise --distributed-timeout-seconds", false});
    plan->page_count = fewest_pages(leader->team, leader->ranks, plan);
    stop_timing(leader);
    return true;
}

static void submit(Backend *backend, const Step *step) {
    Leader *leader = (Leader *)backend;
    Order order = {ORDER_SUBMIT, .step = *step};
    order.step.admissions = NULL;
    order.step.pages = NULL;
    order.step.entries = NULL;
    order.step.words = NULL;
    add_bytes(leader, &order, sizeof order);
    add_bytes(leader, step->admissions, step->admission_count * sizeof(Admission));
    add_bytes(leader, step->pages, step->page_count * sizeof(PageUpdate));
    add_bytes(leader, step->entries, step->entry_count * sizeof(Entry));
    add_bytes(leader, step->words, step->word_count * sizeof(int32_t));
    send_message(leader);
    leader->mask_bytes = step->mask_count * leader->words_per_mask * sizeof(uint32_t);
    start_timing(leader);
    leader->own->submit(leader->own, step);
    stop_timing(leader);
}

static void supply_masks(Backend *backend, const uint32_t *masks) {
    Leader *leader = (Leader *)backend;
    add_bytes(leader, &(Order){.kind = ORDER_MASKS}, sizeof(Order));
    add_bytes(leader, masks, leader->mask_bytes);
    send_message(leader);
    start_timing(leader);
    leader->own->supply_masks(leader->own, masks);
    stop_timing(leader);
}

static bool wait_for_step(Backend *backend, StepResult *result, Error *error) {
    Leader *leader = (Leader *)backend;
    send_order(leader, (Order){ORDER_WAIT, .digest = leader->digest});
    start_timing(leader);
    if (!leader->own->wait(leader->own, result, error)) {
        error_prepend(error, "rank 0");
        team_fail(leader->team, error->message, false);
    }
    stop_timing(leader);
    leader->digest = digest_tokens(leader->digest, result);
    return true;
}

static double read_bandwidth(Backend *backend) {
    Backend *own = ((Leader *)backend)->own;
    return own->read_bandwidth(own);
}

static bool start_profile(Backend *backend, Error *error) {
    Leader *leader = (Leader *)backend;
    send_order(leader, (Order){.kind = ORDER_START_PROFILE});
    start_timing(leader);
    bool ok = leader->own->start_profile(leader->own, error);
    stop_timing(leader);
    return ok;
}

static bool end_profile(Backend *backend, Profile *prefill, Profile *decode, Error *error) {
    Leader *leader = (Leader *)backend;
    send_order(leader, (Order){.kind = ORDER_END_PROFILE});
    start_timing(leader);
    bool ok = leader->own->end_profile(leader->own, prefill, decode, error);
    stop_timing(leader);
    return ok;
}

static void close_leader(Backend *backend) {
    Leader *leader = (Leader *)backend;
    team_end(leader->team);
    leader->own->close(leader->own);
    buffer_free(&leader->message);
    free(leader);
}

Backend *mirror_lead(Team *team, int ranks, Backend *own, Patience patience) {
    Leader *leader = xmalloc(sizeof *leader);
    *leader = (Leader){.own = own, .team = team, .ranks = ranks, .patience = patience};
    leader->backend = (Backend){.device = own->device,
                                .load = load,
                                .submit = submit,
                                .supply_masks = supply_masks,
                                .wait = wait_for_step,
                                .read_bandwidth = read_bandwidth,
                                .start_profile = own->start_profile ? start_profile : NULL,
                                .end_profile = own->end_profile ? end_profile : NULL,
                                .close = close_leader};
    return &leader->backend;
}

typedef struct {
    Team *team;
    Backend *own;
    Holding holding;
    Plan plan; /* zeroed until the weights are in */
    size_t mask_bytes;
    uint64_t digest;
} Follower;

static bool follow_load(Follower *follower, Limits limits, Error *error) {
    const Program *program = follower->holding.program;
    limits.memory_share = follower->holding.memory_share;
    limits.cache_bytes = follower->holding.cache_bytes;
    Plan *plan = &follower->plan;
    if (!follower->own->load(follower->own, program, &limits, plan, error)) return false;
    fewest_pages(follower->team, program->ranks, plan);
    log_info("Rank %d is ready, with %.1f MiB of weights", program->rank,
             (double)plan->weight_bytes / (1 << 20));
    return true;
}

static bool follow_submit(Follower *follower, Step step, const void *records, Error *error) {
    const Program *program = follower->holding.program;
    step.admissions = records;
    step.pages = (const PageUpdate *)(step.admissions + step.admission_count);
    step.entries = (const Entry *)(step.pages + step.page_count);
    step.words = (const int32_t *)(step.entries + step.entry_count);
    if (!step_is_in_bounds(&step, &follower->plan, program))
        return error_set(
            error, "it got a step that does not fit its memory; run the same build of nibble everywhere");
    follower->mask_bytes = sizeof(uint32_t) * step.mask_count * mask_words(program->vocab);
    follower->own->submit(follower->own, &step);
    return true;
}

static bool follow_wait(Follower *follower, uint64_t digest, Error *error) {
    if (digest != follower->digest)
        return error_set(error,
                         "it has sampled other tokens than rank 0; check that the machines have the same "
                         "devices, drivers and libraries, and sound memory");
    StepResult result;
    if (!follower->own->wait(follower->own, &result, error)) return false;
    follower->digest = digest_tokens(digest, &result);
    return true;
}

static bool is_whole_order(const Follower *follower, const Buffer *message) {
    if (message->size < sizeof(Order)) return false;
    const Order *order = (const Order *)message->data;
    size_t bytes = message->size - sizeof *order;
    bool loaded = follower->plan.page_tokens > 0;
    if (loaded == (order->kind == ORDER_LOAD)) return false; /* it comes first, and once */
    switch (order->kind) {
    case ORDER_SUBMIT: return step_has_bytes(&order->step, bytes);
    case ORDER_MASKS: return bytes == follower->mask_bytes;
    case ORDER_START_PROFILE:
    case ORDER_END_PROFILE: return follower->own->start_profile != NULL;
    default: return true;
    }
}

static bool follow_order(Follower *follower, const Buffer *message, Error *error) {
    if (!is_whole_order(follower, message))
        return error_set(error, "it got a malformed order; run the same build of nibble everywhere");
    const Order *order = (const Order *)message->data;
    Backend *own = follower->own;
    Profile prefill, decode;
    switch (order->kind) {
    case ORDER_LOAD: return follow_load(follower, order->limits, error);
    case ORDER_SUBMIT: return follow_submit(follower, order->step, order + 1, error);
    case ORDER_MASKS: own->supply_masks(own, (const uint32_t *)(order + 1)); return true;
    case ORDER_WAIT: return follow_wait(follower, order->digest, error);
    case ORDER_START_PROFILE: return own->start_profile(own, error);
    case ORDER_END_PROFILE: return own->end_profile(own, &prefill, &decode, error);
    }
    return error_set(error, "it got an unknown order; run the same build of nibble everywhere");
}

bool mirror_follow(Team *team, Backend *own, Holding holding, Error *error) {
    Follower follower = {.team = team, .own = own, .holding = holding};
    Buffer message = {0};
    bool ok = true;
    while (ok && team_receive(team, 0, &message)) {
        ok = follow_order(&follower, &message, error);
        team_advance(team);
    }
    buffer_free(&message);
    return ok;
}
