#include "cpu/reference.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"

static float *floats(size_t count) { return xcalloc(count, sizeof(float)); }

static double dot(const float *a, const float *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += (double)a[i] * b[i];
    return sum;
}

static float *apply(Linear linear, const float *x, int stride, int rows) {
    int outputs = linear.matrix->rows, cols = linear.matrix->cols;
    float *weights = floats(outputs * cols), *y = floats(rows * outputs);
    matrix_dequantize(linear.matrix, 0, outputs, weights);
    for (int r = 0; r < rows; r++)
        for (int n = 0; n < outputs; n++)
            y[r * outputs + n] =
                dot(weights + n * cols, x + r * stride, cols) + (linear.bias ? linear.bias[n] : 0);
    free(weights);
    return y;
}

static void normalize(Norm norm, float *x, int count) {
    if (norm.kind == NORM_NONE) return;
    double mean = 0;
    for (int i = 0; i < count && norm.kind == NORM_LAYER; i++) mean += (double)x[i] / count;
    for (int i = 0; i < count; i++) x[i] -= mean;
    double size = sqrt(dot(x, x, count) / count + norm.eps);
    for (int i = 0; i < count; i++) x[i] = norm.weight[i] * x[i] / size;
}

static void rotate(Rope rope, int position, float *x) {
    for (int j = 0; j < rope.dims / 2; j++) {
        float *a = x + (rope.interleaved ? 2 * j : j), *b = a + (rope.interleaved ? 1 : rope.dims / 2);
        double angle = (float)position * rope.frequencies[j], first = *a, second = *b;
        *a = rope.scale * (first * cos(angle) - second * sin(angle));
        *b = rope.scale * (first * sin(angle) + second * cos(angle));
    }
}

static void softmax(double *scores, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += scores[i] = exp(scores[i]);
    for (int i = 0; i < count; i++) scores[i] /= sum;
}

static void attend(double *scores, int count, const float *values, int stride, int width, float *out) {
    softmax(scores, count);
    for (int d = 0; d < width; d++) {
        double sum = 0;
        for (int i = 0; i < count; i++) sum += scores[i] * values[i * stride + d];
        out[d] = sum;
    }
}

static float *gqa(const Program *program, const Gqa *op, const float *n, int rows) {
    int dim = op->head_dim, q_width = op->heads * dim, kv_width = op->kv_heads * dim;
    int window = program->windows[op->cache.group], hidden = program->hidden;
    float *q = apply(op->q, n, hidden, rows), *k = apply(op->k, n, hidden, rows),
          *v = apply(op->v, n, hidden, rows);
    float *attended = floats(rows * q_width);
    double *scores = xcalloc(rows, sizeof(double));
    for (int r = 0; r < rows; r++) {
        for (int h = 0; h < op->kv_heads; h++) {
            normalize(op->k_norm, k + r * kv_width + h * dim, dim);
            rotate(op->rope, r, k + r * kv_width + h * dim);
        }
        int first = window ? MAX(0, r - window + 1) : 0;
        for (int h = 0; h < op->heads; h++) {
            float *query = q + r * q_width + h * dim;
            int kv = h / (op->heads / op->kv_heads) * dim;
            normalize(op->q_norm, query, dim);
            rotate(op->rope, r, query);
            for (int p = first; p <= r; p++)
                scores[p] = op->score_scale * dot(query, k + p * kv_width + kv, dim);
            attend(scores + first, r + 1 - first, v + first * kv_width + kv, kv_width, dim,
                   attended + r * q_width + h * dim);
        }
    }
    float *result = apply(op->o, attended, q_width, rows);
    free(q), free(k), free(v), free(attended), free(scores);
    return result;
}

static float *mla(const Program *program, const Mla *op, const float *n, int rows) {
    int rank = op->q_a.matrix->rows, latent = op->latent_dim, rotary = op->rope.dims, nope = op->nope_dim;
    int a_width = latent + rotary, b_width = op->kv_b->rows, value = op->value_dim;
    float *low = apply(op->q_a, n, program->hidden, rows), *a = apply(op->kv_a, n, program->hidden, rows);
    for (int r = 0; r < rows; r++) {
        normalize(op->q_norm, low + r * rank, rank);
        normalize(op->kv_norm, a + r * a_width, latent);
        rotate(op->rope, r, a + r * a_width + latent);
    }
    float *q = apply(op->q_b, low, rank, rows), *b = apply((Linear){op->kv_b, NULL}, a, a_width, rows);
    float *attended = floats(rows * op->heads * value);
    double *scores = xcalloc(rows, sizeof(double));
    for (int r = 0; r < rows; r++)
        for (int h = 0; h < op->heads; h++) {
            float *query = q + (r * op->heads + h) * (nope + rotary), *keys = b + h * (nope + value);
            rotate(op->rope, r, query + nope);
            for (int p = 0; p <= r; p++)
                scores[p] = op->score_scale * (dot(query, keys + p * b_width, nope) +
                                               dot(query + nope, a + p * a_width + latent, rotary));
            attend(scores, r + 1, keys + nope, b_width, value, attended + (r * op->heads + h) * value);
        }
    float *result = apply(op->o, attended, op->heads * value, rows);
    free(low), free(a), free(q), free(b), free(attended), free(scores);
    return result;
}

static float *mlp(const Program *program, const Mlp *op, const float *n, int rows) {
    int inner = op->gate.matrix->rows;
    float *gate = apply(op->gate, n, program->hidden, rows), *up = apply(op->up, n, program->hidden, rows);
    for (int i = 0; i < rows * inner; i++) gate[i] = gate[i] / (1 + exp(-(double)gate[i])) * up[i];
    float *result = apply(op->down, gate, inner, rows);
    free(gate), free(up);
    return result;
}

/* Replaces the router's logits by each expert's weight, which is 0 if it is not chosen. */
static void route(const Moe *op, float *logits) {
    double s[MAX_EXPERTS], biased[MAX_EXPERTS], sum = 0;
    int count = op->expert_count;
    for (int e = 0; e < count; e++)
        s[e] = op->route == ROUTE_SIGMOID ? 1 / (1 + exp(-(double)logits[e])) : logits[e];
    if (op->route == ROUTE_SOFTMAX) softmax(s, count);
    for (int e = 0; e < count; e++) biased[e] = s[e] + (op->choice_bias ? op->choice_bias[e] : 0);
    for (int e = 0; e < count; e++) {
        int ahead = 0;
        for (int other = 0; other < count; other++) ahead += biased[other] > biased[e];
        sum += logits[e] = ahead < op->top_k ? s[e] : 0;
    }
    for (int e = 0; e < count; e++) logits[e] *= op->scale / (op->normalize ? sum : 1);
}

static float *moe(const Program *program, const Moe *op, const float *n, int rows) {
    int hidden = program->hidden;
    float *weights = apply((Linear){op->router, NULL}, n, hidden, rows);
    float *result = op->shared ? mlp(program, op->shared, n, rows) : floats(rows * hidden);
    for (int r = 0; r < rows; r++) route(op, weights + r * op->expert_count);
    for (int e = 0; e < op->expert_count; e++) {
        float *part = mlp(program, &op->experts[e], n, rows);
        for (int i = 0; i < rows * hidden; i++)
            result[i] += weights[i / hidden * op->expert_count + e] * part[i];
        free(part);
    }
    free(weights);
    return result;
}

float *reference_op(const Program *program, const Op *op, const float *x, float *normed, int rows) {
    int hidden = program->hidden;
    if (op->norm.kind != NORM_NONE) memcpy(normed, x, sizeof(float) * rows * hidden);
    for (int r = 0; r < rows; r++) normalize(op->norm, normed + r * hidden, hidden);
    switch (op->kind) {
    case OP_GQA: return gqa(program, &op->gqa, normed, rows);
    case OP_MLA: return mla(program, &op->mla, normed, rows);
    case OP_MLP: return mlp(program, &op->mlp, normed, rows);
    case OP_MOE: return moe(program, &op->moe, normed, rows);
    default: break;
    }
    CHECK(op->kind == OP_HEAD);
    float *logits = apply((Linear){op->head.matrix, NULL}, normed, hidden, rows);
    for (int i = 0; i < rows * program->vocab; i++) logits[i] *= op->head.scale;
    return logits;
}
