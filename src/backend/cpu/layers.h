/* A program's operations, each with its packed weights. */
#pragma once

#include "backend/cpu/ops.h"
#include "backend/cpu/streams.h"

typedef struct {
    const Op *op;
    MixerLayer mixer; /* if the operation has one */
    union {
        const Packed *embed;
        GqaLayer gqa;
        MlaLayer mla;
        DeltaLayer delta;
        MlpLayer mlp;
        MoeLayer moe;
        HeadLayer head;
        EhProjLayer eh_proj;
    };
} Layer;

/* Starts zeroed. */
typedef struct {
    Layer *all; /* Program.ops, and then the draft operations */
    int count;
    const Layer *head, *drafts; /* the main head, and what follows it */
} Layers;

/* Lists the weights, whose bytes it returns, and states the scratch needs. */
size_t layers_plan(Layers *layers, Context *context);
void layers_load(Layers *layers, const Context *context); /* after weights_pack */
void layers_close(Layers *layers);

/* Any layer but a head, on any number of rows. */
void layer_run(const Context *context, const Layer *layer, const Pass *step);

/* Once a slot that verifies has its new length: moves its recurrent state past the accepted rows. */
void layers_accept(const Context *context, const Layers *layers, Slot *slot);

/* Up to `most` of the rows, from `first` on. */
Pass pass_part(const Context *context, const Pass *pass, int first, int most);
