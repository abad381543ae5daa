#include "backend/cpu/streams.h"

#include "backend/cpu/gemm.h"
#include "backend/cpu/vector.h"
#include "base/memory.h"

enum { LOGITS };     /* the work buffer, which the operation itself then takes over */
enum { PIECE = 64 }; /* values of each stream that are mixed at once */

typedef float Mixing[MAX_STREAMS][MAX_STREAMS];

typedef struct {
    const Program *program;
    const Pass *pass;
    const StreamMixer *op;
    Floats logits;
} Job;

size_t streams_width(const Program *program) {
    size_t streams = program_streams(program);
    return ROUND_UP(streams * (program->hidden + 1), 16);
}

MixerLayer mixer_plan(Context *context, const StreamMixer *op) {
    CHECK(op->streams == program_streams(context->program) && op->streams <= MAX_STREAMS);
    need_work(context, LOGITS, op->matrix->rows);
    return (MixerLayer){op, weights_add(&context->weights, op->matrix)};
}

/* Those of a row of the pass, as [streams][hidden]. */
static Floats streams_of(const Job *job, int r) {
    const Program *program = job->program;
    return (Floats){job->pass->streams + r * streams_width(program), program->hidden,
                    program_streams(program)};
}

static float *post_weights(Floats streams) { return floats_row(streams, streams.rows); }

static void start_row(void *argument, int r) {
    const Job *job = argument;
    Floats streams = streams_of(job, r);
    for (int i = 0; i < streams.rows; i++)
        memcpy(floats_row(streams, i), job->pass->x + r * streams.stride, streams.stride * sizeof(float));
}

void streams_start(const Context *context, const Pass *step) {
    const Program *program = context->program;
    if (program_streams(program))
        for_each_row(context, step->count, streams_width(program), start_row, &(Job){program, .pass = step});
}

/* Divides `count` values that lie `step` apart by their sum + eps. */
static void normalize(float *values, int count, int step, float eps) {
    float sum = 0;
    for (int i = 0; i < count; i++) sum += values[i * step];
    for (int i = 0; i < count; i++) values[i * step] /= sum + eps;
}

/* Sinkhorn's iteration, which makes the matrix nearly doubly stochastic. */
static void make_mixing(const StreamMixer *op, const float *logits, Mixing mixing) {
    int count = op->streams;
    for (int i = 0; i < count; i++, logits += count) {
        float peak = -INFINITY;
        for (int j = 0; j < count; j++) peak = fmaxf(peak, logits[j]);
        for (int j = 0; j < count; j++) mixing[i][j] = expf(logits[j] - peak);
        normalize(mixing[i], count, 1, 0);
        for (int j = 0; j < count; j++) mixing[i][j] += op->eps;
    }
    for (int round = 0; round < op->rounds; round++) {
        for (int i = 0; round > 0 && i < count; i++) normalize(mixing[i], count, 1, op->eps);
        for (int j = 0; j < count; j++) normalize((float *)mixing + j, count, MAX_STREAMS, op->eps);
    }
}

/* out = sum_i weights[i * step] * old[i] */
static void weigh(float old[][PIECE], int streams, const float *weights, int step, int count,
                  float *restrict out) {
    memset(out, 0, count * sizeof *out);
    for (int i = 0; i < streams; i++)
        for (int c = 0; c < count; c++) out[c] += weights[i * step] * old[i][c];
}

static void read_row(void *argument, int r) {
    const Job *job = argument;
    const StreamMixer *op = job->op;
    Floats streams = streams_of(job, r);
    int count = op->streams, hidden = job->program->hidden;

    /* The matrix read the streams as they are, so their norm comes after it. */
    float unit =
        1 / sqrtf(sum_of_squares(streams.data, count * hidden) / (float)(count * hidden) + op->norm_eps);
    float *logits = floats_row(job->logits, r);
    for (int i = 0; i < op->matrix->rows; i++)
        logits[i] = logits[i] * unit * op->scales[MIN(i / count, 2)] + op->bias[i];

    float pre[MAX_STREAMS], old[MAX_STREAMS][PIECE];
    Mixing mixing;
    for (int i = 0; i < count; i++) {
        pre[i] = sigmoid(logits[i]) + op->eps;
        post_weights(streams)[i] = 2 * sigmoid(logits[count + i]);
    }
    make_mixing(op, logits + 2 * count, mixing);
    for (int first = 0; first < hidden; first += PIECE) {
        int length = MIN(PIECE, hidden - first);
        for (int i = 0; i < count; i++)
            memcpy(old[i], floats_row(streams, i) + first, length * sizeof(float));
        weigh(old, count, pre, 1, length, job->pass->x + r * streams.stride + first);
        for (int j = 0; j < count; j++)
            weigh(old, count, (float *)mixing + j, MAX_STREAMS, length, floats_row(streams, j) + first);
    }
}

void mixer_read(const Context *context, const MixerLayer *layer, const Pass *pass) {
    Job job = {context->program, pass, layer->op,
               work_floats(context, LOGITS, layer->matrix->rows, pass->count)};
    Floats all = {pass->streams, streams_width(context->program), pass->count};
    gemms_run(context, &(CpuGemm){.weights = layer->matrix, .x = all, .y = job.logits}, 1);
    for_each_row(context, pass->count, all.stride * layer->op->streams, read_row, &job);
}

static void write_row(void *argument, int r) {
    const Job *job = argument;
    Floats streams = streams_of(job, r);
    float *restrict x = job->pass->x + r * streams.stride;
    for (int i = 0; i < streams.rows; i++) {
        float *restrict stream = floats_row(streams, i), weight = post_weights(streams)[i];
        for (size_t c = 0; c < streams.stride; c++) stream[c] += weight * x[c];
    }
    memset(x, 0, streams.stride * sizeof *x);
    float share = 1 / (float)streams.rows;
    for (int i = 0; i < streams.rows; i++)
        for (size_t c = 0; c < streams.stride; c++) x[c] += share * floats_row(streams, i)[c];
}

void mixer_write(const Context *context, const Pass *step) {
    const Program *program = context->program;
    for_each_row(context, step->count, streams_width(program), write_row, &(Job){program, .pass = step});
}
