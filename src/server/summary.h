/* The figures of one request that generates, for the log and for the page. None of them is a user's text. */
#pragma once

#include "server/choice.h"

/* On clock_seconds(), over all of a request's choices; 0 for what has not happened. */
typedef struct {
    double arrived, first_token, last_token;
} RequestTimes;

/* A figure that the request did not get far enough for is negative. */
typedef struct {
    int64_t prompt, cached, output; /* tokens, as in the reply's usage */
    double first_token_seconds, tokens_per_second, seconds;
    double ended_at;
    char finish_reasons[32]; /* each that some choice has, once */
} Summary;

/* `count` is 0 for a request that did not reach the engine. */
Summary summary_make(const Choice *choices, int count, const RequestTimes *times, double now);

/* Appends the figures in words, for a request that reached the engine. */
void summary_describe(const Summary *summary, Buffer *out);
