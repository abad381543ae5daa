#include "engine/client.h"

#include "base/memory.h"
#include "base/mix.h"

Client *client_new(int max_len, uint64_t text, int prompt_count, int max_tokens) {
    Client *client = xcalloc(1, sizeof *client);
    client->max_len = max_len;
    client->tokens = xcalloc(MAX(max_len, prompt_count), sizeof(int32_t));
    for (int i = 0; i < prompt_count; i++) client->tokens[i] = (int32_t)(mix64(mix64(text) + i) % FAKE_VOCAB);
    client->options = (SequenceOptions){.owner = client,
                                        .prompt = client->tokens,
                                        .prompt_count = prompt_count,
                                        .max_tokens = max_tokens,
                                        .stop_tokens = client->stops};
    return client;
}

void client_free(Client *client) {
    assert_int_equal(client->constraint_frees, client->options.constraint != NULL);
    free(client->tokens);
    free(client);
}

/* The grammar: a token's id is congruent to its place in the output, modulo 3. */
static void allow(uint32_t *mask, int place) {
    for (int token = place % 3; token < FAKE_VOCAB; token += 3) mask[token / 32] |= 1U << token % 32;
}

static void fill_mask(Constraint *constraint, int depth, uint32_t *mask) {
    const Client *client = (Client *)constraint;
    assert_true(depth <= client->draft_count && client->expected_at == client->accepted);
    for (int i = 0; i < depth; i++) assert_int_equal(client->drafts[i] % 3, (client->accepted + i) % 3);
    allow(mask, client->accepted + depth);
}

static void expect(Constraint *constraint, const int32_t *drafts, int count) {
    Client *client = (Client *)constraint;
    client->expected_at = client->accepted;
    client->draft_count = count;
    for (int i = 0; i < count; i++) client->drafts[i] = drafts[i];
}

static bool accept(Constraint *constraint, int32_t token) {
    return token % 3 == ((Client *)constraint)->accepted++ % 3;
}

static void free_constraint(Constraint *constraint) { ((Client *)constraint)->constraint_frees++; }

void client_constrain(Client *client) {
    client->constraint = (Constraint){fill_mask, accept, expect, free_constraint, NULL, NULL};
    client->options.constraint = &client->constraint;
}

static uint64_t state_before(Client *client, int position) {
    while (client->state_count < position)
        client->state = fake_advance(client->state, client->tokens[client->state_count++]);
    return client->state;
}

static void check_score(Client *client, const Event *event, int top) {
    uint64_t state = state_before(client, event->position);
    TokenLogprob score = fake_score(state, client->tokens[event->position]);
    assert_memory_equal(&event->score, &score, sizeof score);
    assert_int_equal(event->top_count, top);
    for (int place = 0; place < top; place++) {
        TopLogprob alternative = fake_alternative(state, place);
        assert_memory_equal(&event->top[place], &alternative, sizeof alternative);
    }
}

static bool has_stopped(const Client *client) {
    int32_t last = client->tokens[client->options.prompt_count + client->output_count - 1];
    for (int i = 0; i < client->options.stop_count; i++)
        if (client->output_count && client->stops[i] == last) return true;
    return false;
}

static bool is_complete(const Client *client) {
    const SequenceOptions *options = &client->options;
    if (options->prompt_logprobs && client->score_count < options->prompt_count - 1) return false;
    return has_stopped(client) ||
           client->output_count == MIN(options->max_tokens, client->max_len - options->prompt_count);
}

static void see_token(Client *client, const Event *event) {
    const SequenceOptions *options = &client->options;
    assert_int_equal(client->score_count, options->prompt_logprobs ? options->prompt_count - 1 : 0);
    assert_int_equal(event->position, options->prompt_count + client->output_count);
    uint32_t allowed[2] = {0};
    for (int place = 0; place < 3; place++)
        if (!options->constraint || client->allows_all || place == client->output_count % 3)
            allow(allowed, place);
    for (int i = 0; i < options->stop_count && client->output_count < options->min_tokens; i++)
        allowed[client->stops[i] / 32] &= ~(1U << client->stops[i] % 32);
    int32_t token = fake_sample(state_before(client, event->position), options->sampling.seed, allowed);
    assert_int_equal(event->score.token, token);
    client->tokens[event->position] = token;
    client->output_count++;
    if (options->logprobs) check_score(client, event, options->top);
}

static void see_finish(Client *client, const Event *event) {
    client->finished = true;
    client->finish = *event;
    if (!client->saw_last && event->reason == FINISH_CANCELLED) {
        assert_true(client->may_cancel);
    } else if (!client->saw_last && event->reason == FINISH_ERROR) {
        assert_true(client->may_fail && event->message);
    } else {
        int32_t last = client->tokens[client->options.prompt_count + client->output_count - 1];
        assert_true(is_complete(client));
        assert_int_equal(event->reason, has_stopped(client) ? FINISH_STOP : FINISH_LENGTH);
        assert_int_equal(event->stop_token, has_stopped(client) ? last : -1);
    }
}

void client_see(const Event *event) {
    Client *client = event->owner;
    assert_false(client->finished);
    assert_true(event->cached_tokens < client->options.prompt_count);
    if (event->kind == EVENT_FINISH) {
        see_finish(client, event);
        return;
    }
    assert_false(is_complete(client));
    if (event->kind == EVENT_TOKEN) {
        see_token(client, event);
    } else {
        assert_true(client->options.prompt_logprobs);
        assert_int_equal(event->position, ++client->score_count);
        check_score(client, event, client->options.prompt_top);
    }
    assert_int_equal(event->last, is_complete(client));
    client->saw_last = event->last;
}

static Backend *backend_of(const Rig *rig) { return rig->tiers ? &rig->tiers->backend : &rig->fake->backend; }

static Rig *open_on(Fake *fake, FakeTiers *tiers, EngineOptions options) {
    Rig *rig = xcalloc(1, sizeof *rig);
    options.plan = &fake->plan;
    options.program = &fake->program;
    rig->fake = fake;
    rig->tiers = tiers;
    rig->layout = layout_of(&options);
    rig->pipeline = pipeline_open(&rig->layout, backend_of(rig), &rig->events);
    return rig;
}

Rig *rig_open(Fake *fake, EngineOptions options) { return open_on(fake, NULL, options); }

Rig *rig_open_tiered(FakeTiers *tiers, EngineOptions options) {
    return open_on(tiers->device, tiers, options);
}

/* Some tests are linked so that this takes the place of usleep: fake copies take turns, and no time. */
int __wrap_usleep(unsigned microseconds) { /* NOLINT(bugprone-reserved-identifier) */
    (void)microseconds;
    return 0;
}

Client *rig_client(Rig *rig, uint64_t text, int prompt_count, int max_tokens) {
    CHECK(rig->client_count < MAX_CLIENTS);
    Client *client = client_new(rig->layout.plan.limits.max_len, text, prompt_count, max_tokens);
    rig->clients[rig->client_count++] = client;
    client->id = rig->client_count;
    return client;
}

static void deliver(Rig *rig) {
    const Event *events = events_view(&rig->events);
    for (size_t i = 0; i < rig->events.count; i++) {
        assert_int_equal(events[i].id, ((Client *)events[i].owner)->id);
        client_see(&events[i]);
    }
    events_clear(&rig->events);
}

Client *rig_submit(Rig *rig, Client *client) {
    Error error;
    Sequence *sequence = sequence_new(&rig->layout, &client->options, &error);
    CHECK(sequence);
    sequence->id = client->id;
    pipeline_add(rig->pipeline, sequence);
    deliver(rig);
    return client;
}

void rig_cancel(Rig *rig, Client *client) {
    client->may_cancel = true;
    pipeline_cancel(rig->pipeline, client->id);
    deliver(rig);
    assert_true(client->finished);
}

void rig_turn(Rig *rig) {
    pipeline_turn(rig->pipeline);
    deliver(rig);
}

void rig_drain(Rig *rig) {
    for (int turns = 0; !pipeline_is_idle(rig->pipeline); turns++) {
        assert_true(turns < 1000000);
        rig_turn(rig);
    }
    for (int i = 0; i < rig->client_count; i++) assert_true(rig->clients[i]->finished);
    EngineStats stats = pipeline_stats(rig->pipeline);
    assert_true(stats.running == 0 && stats.waiting == 0 && stats.cache_use == 0);
    assert_true(stats.failure || !stats.pending_copies);
}

void rig_close(Rig *rig) {
    pipeline_close(rig->pipeline);
    backend_of(rig)->close(backend_of(rig));
    for (int i = 0; i < rig->client_count; i++) client_free(rig->clients[i]);
    events_free(&rig->events);
    free(rig);
}
