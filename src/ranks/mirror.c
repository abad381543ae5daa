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

/* What the ranks have reported of one copy so far. */
typedef struct {
    int reports;
    bool failed;
    float seconds;
} Tally;

typedef struct {
    Backend backend;
    Backend *own;
    Team *team;
    int ranks;
    Patience patience;
    Buffer message;
    size_t words_per_mask, mask_bytes; /* the second, of the last step's masks */
    uint64_t digest;
    int copies_in_flight;
    Tally *tallies;      /* [MAX_COPIES], by id */
    CopyResult *results; /* [MAX_COPIES] */
} Leader;

static uint64_t digest_tokens(uint64_t digest, const StepResult *result) {
    for (int i = 0; i < result->score_count; i++) digest = mix64(digest + (uint32_t)result->scores[i].token);
    return digest;
}

static bool step_has_bytes(const Step *step, size_t bytes) {
    if ((step->admission_count | step->page_count | step->entry_count | step->word_count | step->copy_count |
         step->state_copy_count | step->mask_count) < 0)
        return false;
    return bytes == step->copy_count * sizeof(Copy) + step->admission_count * sizeof(Admission) +
                        step->page_count * sizeof(PageUpdate) + step->entry_count * sizeof(Entry) +
                        step->state_copy_count * sizeof(StateCopy) + step->word_count * sizeof(int32_t);
}

static void keep_fewest_pages(Team *team, int ranks, Plan *plan) {
    int own[] = {plan->page_count, plan->tiers.host_pages, plan->tiers.disk_pages};
    int all[MAX_RANKS][COUNT_OF(own)];
    team_exchange(team, own, sizeof own, all);
    for (int rank = 0; rank < ranks; rank++) {
        plan->page_count = MIN(plan->page_count, all[rank][0]);
        plan->tiers.host_pages = MIN(plan->tiers.host_pages, all[rank][1]);
        plan->tiers.disk_pages = MIN(plan->tiers.disk_pages, all[rank][2]);
    }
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
    keep_fewest_pages(leader->team, leader->ranks, plan);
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
    order.step.copies = NULL;
    order.step.state_copies = NULL;
    add_bytes(leader, &order, sizeof order);
    add_bytes(leader, step->copies, step->copy_count * sizeof(Copy));
    add_bytes(leader, step->admissions, step->admission_count * sizeof(Admission));
    add_bytes(leader, step->pages, step->page_count * sizeof(PageUpdate));
    add_bytes(leader, step->entries, step->entry_count * sizeof(Entry));
    add_bytes(leader, step->state_copies, step->state_copy_count * sizeof(StateCopy));
    add_bytes(leader, step->words, step->word_count * sizeof(int32_t));
    send_message(leader);
    leader->copies_in_flight += step->copy_count;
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

static void tally_results(Leader *leader, const CopyResult *results, size_t count, StepResult *all) {
    for (size_t i = 0; i < count; i++) {
        int id = results[i].id;
        if (id < 0 || id >= MAX_COPIES || all->copy_count == leader->copies_in_flight)
            team_fail(leader->team,
                      "a rank reported an unknown copy; run the same build of nibble everywhere", false);
        Tally *tally = &leader->tallies[id];
        tally->failed |= !results[i].succeeded;
        tally->seconds = MAX(tally->seconds, results[i].seconds);
        if (++tally->reports < leader->ranks) continue;
        leader->results[all->copy_count++] = (CopyResult){id, !tally->failed, tally->seconds};
        *tally = (Tally){0};
    }
}

/* Replaces rank 0's own results by those of the copies that all ranks have now finished. */
static void gather_copies(Leader *leader, StepResult *result) {
    const CopyResult *own = result->copies;
    int own_count = result->copy_count;
    result->copies = leader->results;
    result->copy_count = 0;
    tally_results(leader, own, own_count, result);
    Buffer *message = &leader->message;
    for (int rank = 1; rank < leader->ranks; rank++)
        while (team_poll(leader->team, rank, message))
            tally_results(leader, (const CopyResult *)message->data, message->size / sizeof(CopyResult),
                          result);
    buffer_truncate(message, 0);
    leader->copies_in_flight -= result->copy_count;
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
    if (leader->copies_in_flight) gather_copies(leader, result);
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
    free(leader->tallies);
    free(leader->results);
    free(leader);
}

Backend *mirror_lead(Team *team, int ranks, Backend *own, Patience patience) {
    Leader *leader = xmalloc(sizeof *leader);
    *leader = (Leader){.own = own,
                       .team = team,
                       .ranks = ranks,
                       .patience = patience,
                       .tallies = xcalloc(MAX_COPIES, sizeof(Tally)),
                       .results = xcalloc(MAX_COPIES, sizeof(CopyResult))};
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
    keep_fewest_pages(follower->team, program->ranks, plan);
    log_info("Rank %d is ready, with %.1f MiB of weights", program->rank,
             (double)plan->weight_bytes / (1 << 20));
    return true;
}

static bool follow_submit(Follower *follower, Step step, const void *records, Error *error) {
    const Program *program = follower->holding.program;
    step.copies = records;
    step.admissions = (const Admission *)(step.copies + step.copy_count);
    step.pages = (const PageUpdate *)(step.admissions + step.admission_count);
    step.entries = (const Entry *)(step.pages + step.page_count);
    step.state_copies = (const StateCopy *)(step.entries + step.entry_count);
    step.words = (const int32_t *)(step.state_copies + step.state_copy_count);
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
    if (result.copy_count) team_send(follower->team, result.copies, result.copy_count * sizeof(CopyResult));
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
