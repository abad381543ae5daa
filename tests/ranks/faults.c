/* Linked into a copy of nibble, this gives the CPU back end the faults of GPUs and their links. FAULT names
 * one. Those of the link go away under SAFER_LINK=1, as a GPU's do without peer access. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backend/cpu/cpu_backend.h"
#include "model/one_layer.h"

static Backend sound;
static int rank = 1; /* the faulty one, which a sole rank counts as */

static bool has_fault(const char *name) {
    const char *fault = getenv("FAULT");
    return fault && strcmp(fault, name) == 0;
}

static bool has_link_fault(const char *name) {
    const char *safer = getenv("SAFER_LINK");
    return rank == 1 && has_fault(name) && !(safer && strcmp(safer, "1") == 0);
}

static void hang_if(bool condition) {
    if (!condition) return;
    fputs("The fault has set in\n", stderr);
    for (;;) pause();
}

static bool connect_ranks(Backend *backend, Peers *peers, Link *link, Error *error) {
    rank = peers->place.rank;
    if (getenv("SET_WHILE_CONNECTING")) return error_set(error, "a variable of the last start was kept");
    if (has_fault("lost-writes")) setenv("SET_WHILE_CONNECTING", "1", 1);
    if (has_link_fault("no-peer-access")) peers->fail(peers, "peer access is not supported");
    return sound.connect(backend, peers, link, error);
}

static bool reduce(Backend *backend, float *values, int count, int repeats, Error *error) {
    hang_if(has_link_fault("lost-writes"));
    if (has_link_fault("bad-address")) return error_set(error, "an illegal memory access");
    bool ok = sound.reduce(backend, values, count, repeats, error);
    if (has_link_fault("wrong-sums")) values[count - 1]++;
    return ok;
}

/* For `nibble check`, whose programs are one layer: the fast path pairs the wrong values in its rotation. */
static const Program *with_wrong_rotation(const Program *program) {
    static Op ops[ONE_LAYER_OPS];
    static Program wrong;
    memcpy(ops, program->ops, sizeof ops);
    ops[1].gqa.rope.interleaved ^= true;
    wrong = *program, wrong.ops = ops;
    return &wrong;
}

static bool load(Backend *backend, const Program *program, const Limits *limits, Plan *plan, Error *error) {
    hang_if(rank == 1 && has_fault("stuck-load"));
    if (has_fault("wrong-rotation") && strcmp(backend->kind, "plain") != 0)
        program = with_wrong_rotation(program);
    return sound.load(backend, program, limits, plan, error);
}

static bool wait_for_step(Backend *backend, StepResult *result, Error *error) {
    hang_if(rank == 1 && has_fault("stuck-step"));
    if (rank == 1 && has_fault("device-error")) return error_set(error, "the card fell off the bus");
    bool ok = sound.wait(backend, result, error);
    if (rank == 1 && has_fault("other-tokens") && result->score_count)
        ((TokenLogprob *)result->scores)->token++;
    return ok;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
Backend *__real_cpu_backend_open(const CpuOptions *options, Error *error);

Backend *__wrap_cpu_backend_open(const CpuOptions *options, Error *error) {
    Backend *backend = __real_cpu_backend_open(options, error);
    if (!backend) return NULL;
    sound = *backend;
    backend->safer_link = getenv("SAFER_LINK") ? NULL : "SAFER_LINK";
    backend->device_count = has_fault("three-devices") ? 3 : 0;
    backend->connect = connect_ranks, backend->reduce = reduce, backend->load = load,
    backend->wait = wait_for_step;
    return backend;
}
/* NOLINTEND(bugprone-reserved-identifier) */
