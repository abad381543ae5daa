/* Configs, safetensors, the readers of every weight format, and cutting a model for two ranks.
 *
 * A JSON object is a folder: its files by name, and "tensors", which maps names to [dtype, shape, elements].
 * The elements are integers that give the bits, and repeat to fill the shape. Since the offsets are worked
 * out here, a changed shape reaches the format's reader. Any other input is a safetensors file. */
#include "checkpoint/safetensors.h"
#include "fuzz.h"
#include "model/model.h"

enum { MAX_DATA_BYTES = 1 << 20 };

static size_t element_bytes(const json_t *dtype) {
    const char *name = json_is_string(dtype) ? json_string_value(dtype) : "";
    return strstr(name, "64") ? 8 : strstr(name, "32") ? 4 : strstr(name, "16") ? 2 : 1;
}

/* Returns the tensor's entry in the header. */
static json_t *lay_out(const json_t *tensor, Buffer *data) {
    json_t *dtype = json_array_get(tensor, 0), *shape = json_array_get(tensor, 1);
    const json_t *elements = json_array_get(tensor, 2);
    size_t width = element_bytes(dtype), bytes = width, start = data->size;
    for (size_t i = 0; i < json_array_size(shape); i++) bytes *= json_integer_value(json_array_get(shape, i));
    if (bytes > MAX_DATA_BYTES - start) bytes = 0;
    size_t period = MIN(bytes, width * MAX(json_array_size(elements), 1));
    char *filled = xmalloc(bytes + 1);
    for (size_t at = 0; at < period; at += width)
        memcpy(filled + at, &(int64_t){json_integer_value(json_array_get(elements, at / width))}, width);
    for (size_t at = period; at < bytes; at *= 2) memcpy(filled + at, filled, MIN(at, bytes - at));
    buffer_append(data, filled, bytes);
    free(filled);
    return json_pack("{sO? sO? s[II]}", "dtype", dtype, "shape", shape, "data_offsets", (json_int_t)start,
                     (json_int_t)data->size);
}

static void write_tensors(json_t *tensors) {
    Buffer data = {0}, file = {0};
    json_t *header = json_object(), *tensor;
    const char *name;
    json_object_foreach(tensors, name, tensor) json_object_set_new(header, name, lay_out(tensor, &data));
    buffer_append(&file, &(uint64_t){0}, sizeof(uint64_t));
    json_write_value(&(JsonWriter){.out = &file}, NULL, header);
    memcpy(file.data, &(uint64_t){file.size - sizeof(uint64_t)}, sizeof(uint64_t));
    buffer_append(&file, buffer_text(&data), data.size);
    scratch_write("model.safetensors", file.data, file.size);
    json_decref(header);
    buffer_free(&data);
    buffer_free(&file);
}

/* Whatever opened must be readable to its ends, into buffers of just the promised size. */
static void read_matrix(const Matrix *matrix) {
    if (!matrix || !matrix->rows) return;
    size_t groups = (size_t)matrix_groups(matrix);
    MatrixRows out = {xmalloc(matrix_row_bytes(matrix)), xmalloc(groups * sizeof(float)), xmalloc(groups)};
    matrix->read(matrix, 0, 1, out);
    matrix->read(matrix, matrix->rows - 1, 1, out);
    free(out.codes);
    free(out.scales);
    free(out.zeros);
}

static void read_mlp(const Mlp *mlp) {
    read_matrix(mlp->gate.matrix);
    read_matrix(mlp->up.matrix);
    read_matrix(mlp->down.matrix);
}

static void read_indexer(const Indexer *indexer) {
    read_matrix(indexer->q);
    read_matrix(indexer->k);
    read_matrix(indexer->gate);
    read_matrix(indexer->head_weights);
}

static void read_op(const Op *op) {
    if (op->mixer) read_matrix(op->mixer->matrix);
    switch (op->kind) {
    case OP_EMBED: read_matrix(op->embed); break;
    case OP_HEAD: read_matrix(op->head.matrix); break;
    case OP_EH_PROJ: read_matrix(op->eh_proj.matrix); break;
    case OP_MLP: read_mlp(&op->mlp); break;
    case OP_GQA:
        read_mlp(&(Mlp){op->gqa.q, op->gqa.k, op->gqa.v, 0});
        read_matrix(op->gqa.o.matrix);
        read_matrix(op->gqa.gate.matrix);
        break;
    case OP_DELTA:
        read_matrix(op->delta.qkv);
        read_matrix(op->delta.q);
        read_matrix(op->delta.k);
        read_matrix(op->delta.v);
        read_matrix(op->delta.decay_down);
        read_matrix(op->delta.gate_down);
        read_matrix(op->delta.gate);
        read_matrix(op->delta.decay);
        read_matrix(op->delta.beta);
        read_matrix(op->delta.o);
        break;
    case OP_MLA:
        read_mlp(&(Mlp){op->mla.q_a, op->mla.q_b, op->mla.kv_a, 0});
        read_matrix(op->mla.kv_b);
        read_matrix(op->mla.o.matrix);
        if (op->mla.indexer) read_indexer(op->mla.indexer);
        break;
    case OP_MOE:
        read_matrix(op->moe.router);
        for (int i = 0; i < moe_local_experts(&op->moe); i++) read_mlp(&op->moe.experts[i]);
        if (op->moe.shared) read_mlp(op->moe.shared);
        read_matrix(op->moe.shared_gate);
        break;
    }
}

static void open_model(const json_t *files) {
    ModelOptions options = {.folder = scratch_folder(),
                            .quantize_bits = json_is_true(json_object_get(files, "round")) ? 4 : 0,
                            .mtp = json_is_true(json_object_get(files, "mtp"))};
    if (json_is_true(json_object_get(files, "cut"))) options.shard = (Shard){.rank = 1, .ranks = 2};
    Error error;
    Model *model = model_open(&options, &error);
    CHECK(model || error.message[0]);
    if (!model) return;
    const Program *program = model_program(model);
    for (int i = 0; i < program->op_count; i++) read_op(&program->ops[i]);
    for (int i = 0; i < program->draft_op_count; i++) read_op(&program->draft_ops[i]);
    model_close(model);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const names[] = {
        "config.json",          "generation_config.json",       "quantize_config.json",
        "hf_quant_config.json", "model.safetensors.index.json", NULL};
    json_t *files = read_json(data, size);
    scratch_fill(files, names);
    if (json_is_object(files)) {
        write_tensors(json_object_get(files, "tensors"));
        open_model(files);
    } else {
        Error error;
        scratch_write("model.safetensors", data, size);
        TensorSet *set = tensors_open(scratch_folder(), &error);
        if (set) (void)tensors_fingerprint(set);
        tensors_close(set);
    }
    json_decref(files);
    return 0;
}
