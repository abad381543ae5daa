/* Clients that check each event against what the fake model gives when it runs alone, without pages, and a
 * rig that turns a pipeline by hand, so that a test is the same every time. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "engine/fake_tiers.h"
#include "engine/pipeline.h"

typedef struct {
    Constraint constraint; /* first, so that it leads back to the client */
    SequenceOptions options;
    int32_t *tokens; /* the prompt, then the output so far */
    int32_t stops[2];
    int max_len;
    SequenceId id;
    bool may_cancel, may_fail;
    bool allows_all; /* its constraint is not the grammar of client_constrain */

    int output_count, score_count;
    uint64_t state; /* after the tokens that events have covered */
    int state_count;
    bool saw_last, finished;
    Event finish;
    int accepted, constraint_frees;
    int32_t drafts[MAX_DRAFTS];
    int draft_count, expected_at;
} Client;

/* The prompt is a function of `text`, so equal texts share a prefix. Change `options` before submitting. */
Client *client_new(int max_len, uint64_t text, int prompt_count, int max_tokens);
void client_constrain(Client *client);
void client_see(const Event *event);
void client_free(Client *client);

enum { MAX_CLIENTS = 128 };

typedef struct {
    Fake *fake;
    FakeTiers *tiers; /* or NULL */
    Layout layout;
    EventList events;
    Pipeline *pipeline;
    Client *clients[MAX_CLIENTS];
    int client_count;
} Rig;

/* `options` gives the engine's policy; its back end, plan and program are filled in. Takes the fake. */
Rig *rig_open(Fake *fake, EngineOptions options);
Rig *rig_open_tiered(FakeTiers *tiers, EngineOptions options);
Client *rig_client(Rig *rig, uint64_t text, int prompt_count, int max_tokens); /* freed with the rig */
Client *rig_submit(Rig *rig, Client *client);
void rig_cancel(Rig *rig, Client *client);
void rig_turn(Rig *rig);

/* Runs until idle, and checks that every client has finished and every page is back. */
void rig_drain(Rig *rig);
void rig_close(Rig *rig);
