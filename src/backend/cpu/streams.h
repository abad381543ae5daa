/* Several residual streams, as StreamMixer describes them. Between operations, Pass.x is their mean. */
#pragma once

#include "backend/cpu/context.h"

typedef struct {
    const StreamMixer *op;
    const Packed *matrix;
} MixerLayer;

/* Floats in a row of Pass.streams: the streams, and then their weights for the running operation's result. */
size_t streams_width(const Program *program);

MixerLayer mixer_plan(Context *context, const StreamMixer *op);

/* Copies x, the embedding, to each stream, if the program has any. */
void streams_start(const Context *context, const Pass *step);

/* Before an operation: puts what it reads in x, and mixes the streams. */
void mixer_read(const Context *context, const MixerLayer *layer, const Pass *pass);

/* After it, when x is its result: adds that to the streams. */
void mixer_write(const Context *context, const Pass *step);
