#include "checkpoint/safetensors.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/arena.h"
#include "base/log.h"
#include "checkpoint/config.h"
#include "checkpoint/inner_path.h"
#include "checkpoint/weight_map.h"

#define SINGLE_FILE "model.safetensors"
#define LFS_POINTER "version https://git-lfs"

enum { LENGTH_BYTES = 8, MAX_HEADER_BYTES = 100 * 1000 * 1000 }; /* the format's own limit */
enum { LEAST_DROP_BYTES = 8 << 20, MOST_DROPS = 128, EVICTION_BYTES = 1 << 30 };

typedef struct {
    const char *path, *file;
    uint8_t *bytes;
    size_t size;
    struct timespec modified_at, changed_at;
    bool spare;
} Shard;

struct TensorSet {
    Arena arena;
    Shard *shards;
    size_t shard_count, shard_capacity;
    Tensor *tensors; /* sorted by name */
    size_t count, capacity;
    size_t mapped_bytes;
    atomic_size_t read_bytes;
    bool evicts;
};

static const struct {
    const char *name;
    size_t bytes;
} DTYPES[DTYPE_OTHER] = {
    [DTYPE_BF16] = {"BF16", 2},    [DTYPE_F16] = {"F16", 2}, [DTYPE_F32] = {"F32", 4},
    [DTYPE_E4M3] = {"F8_E4M3", 1}, [DTYPE_I8] = {"I8", 1},   [DTYPE_U8] = {"U8", 1},
    [DTYPE_I32] = {"I32", 4},      [DTYPE_I64] = {"I64", 8},
};

const char *dtype_name(Dtype dtype) { return DTYPES[dtype].name; }

static bool map_shard(Shard *shard, const char *path, Error *error) {
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return error_set(error, "cannot be opened (%s)", error_of_open(path).message);
    struct stat status;
    bool ok = false;
    if (fstat(file, &status) != 0 || !S_ISREG(status.st_mode)) {
        error_format(error, "is not a regular file");
    } else if (status.st_size < LENGTH_BYTES) {
        error_format(error, "is truncated: it has %lld bytes", (long long)status.st_size);
    } else {
        shard->size = (size_t)status.st_size;
        shard->modified_at = status.st_mtim;
        shard->changed_at = status.st_ctim;
        shard->bytes = mmap(NULL, shard->size, PROT_READ, MAP_PRIVATE, file, 0);
        ok = shard->bytes != MAP_FAILED || error_set(error, "cannot be mapped (%s)", strerror(errno));
    }
    close(file);
    return ok;
}

static bool read_size(const json_t *array, size_t index, size_t *size) {
    const json_t *value = json_array_get(array, index);
    *size = (size_t)json_integer_value(value);
    return json_is_integer(value) && json_integer_value(value) >= 0;
}

/* Fills in the type and the shape, and `span` with the tensor's first byte and its end. */
static bool read_entry(TensorSet *set, const json_t *entry, Tensor *tensor, size_t span[2]) {
    const char *dtype = json_string_value(json_object_get(entry, "dtype"));
    const json_t *shape = json_object_get(entry, "shape"), *offsets = json_object_get(entry, "data_offsets");
    if (!dtype || !json_is_array(shape) || !read_size(offsets, 0, &span[0]) ||
        !read_size(offsets, 1, &span[1]) || span[0] > span[1])
        return false;
    tensor->rank = (int)json_array_size(shape);
    tensor->count = 1;
    for (int i = 0; i < tensor->rank; i++) {
        size_t size;
        if (!read_size(shape, (size_t)i, &size) ||
            __builtin_mul_overflow(tensor->count, size, &tensor->count))
            return false;
        if (i < MAX_RANK) tensor->shape[i] = (int64_t)size;
    }
    while (tensor->dtype < DTYPE_OTHER && strcmp(dtype, DTYPES[tensor->dtype].name) != 0) tensor->dtype++;
    if (tensor->dtype == DTYPE_OTHER) {
        tensor->dtype_name = arena_keep(&set->arena, xstrdup(dtype));
        return true;
    }
    tensor->dtype_name = DTYPES[tensor->dtype].name;
    size_t bytes;
    return !__builtin_mul_overflow(tensor->count, DTYPES[tensor->dtype].bytes, &bytes) &&
           bytes == span[1] - span[0];
}

static bool add_tensors(TensorSet *set, Shard shard, json_t *header, size_t data_at, const json_t *homes,
                        Error *error) {
    size_t held = shard.size - data_at, described = 0, end = 0;
    const char *name;
    json_t *entry;
    json_object_foreach(header, name, entry) {
        if (strcmp(name, "__metadata__") == 0) continue;
        Tensor tensor = {.file = shard.file};
        size_t span[2];
        if (!read_entry(set, entry, &tensor, span))
            return error_set(error, "is damaged: the type, shape and offsets of %.200s disagree", name);
        described += span[1] - span[0];
        end = MAX(end, span[1]);
        /* Where two shards hold a tensor, the index says which is meant. */
        const char *home = json_string_value(json_object_get(homes, name));
        if (span[1] > held || (home && strcmp(home, shard.file) != 0)) continue;
        tensor.source = shard.spare ? SOURCE_SPARE
                        : home      ? SOURCE_INDEXED
                        : homes     ? SOURCE_UNINDEXED
                                    : SOURCE_SHARD;
        tensor.name = arena_keep(&set->arena, xstrdup(name));
        tensor.data = shard.bytes + data_at + span[0];
        RESERVE(set->tensors, set->capacity, set->count + 1);
        set->tensors[set->count++] = tensor;
    }
    if (end > held)
        return error_set(error, "is truncated: it has %zu bytes, expected %zu", shard.size, data_at + end);
    if (described != held)
        return error_set(error, "is damaged: it has %zu bytes of data, but its header describes %zu", held,
                         described);
    return true;
}

static bool read_header(TensorSet *set, Shard shard, const json_t *homes, Error *error) {
    uint64_t length;
    memcpy(&length, shard.bytes, LENGTH_BYTES);
    if (length == 0 || length > MAX_HEADER_BYTES) return error_set(error, "is not a safetensors file");
    if (length > shard.size - LENGTH_BYTES)
        return error_set(error, "is truncated: it has %zu bytes, but its header alone needs %zu", shard.size,
                         (size_t)length + LENGTH_BYTES);
    Error cause;
    json_t *header = json_read_text((const char *)shard.bytes + LENGTH_BYTES, length, &cause);
    bool ok = json_is_object(header)
                  ? add_tensors(set, shard, header, LENGTH_BYTES + length, homes, error)
                  : error_set(error, "has a damaged header (%s)", header ? "not an object" : cause.message);
    json_decref(header);
    return ok;
}

static bool add_shard(TensorSet *set, const char *folder, const char *file, const json_t *homes, bool spare,
                      Error *error) {
    const char *path = arena_printf(&set->arena, "%s/%s", folder, file);
    Shard shard = {.path = path, .file = path + strlen(folder) + 1, .spare = spare};
    Error cause;
    if (!map_shard(&shard, path, &cause))
        return error_set(error, "%s %s; %sdownload the checkpoint again", path, cause.message,
                         homes && !spare ? WEIGHT_INDEX " names it, so correct that or " : "");
    RESERVE(set->shards, set->shard_capacity, set->shard_count + 1);
    set->shards[set->shard_count++] = shard;
    if (!spare) set->mapped_bytes += shard.size;
    if (shard.size >= strlen(LFS_POINTER) && memcmp(shard.bytes, LFS_POINTER, strlen(LFS_POINTER)) == 0)
        return error_set(error, "%s is a Git LFS pointer, not the weights; run `git lfs pull` in its folder",
                         path);
    return read_header(set, shard, homes, &cause) ||
           error_set(error, "%s %s; delete it and download it again", path, cause.message);
}

static bool add_indexed_shards(TensorSet *set, const char *folder, json_t *homes, Error *error) {
    if (json_object_size(homes) == 0)
        return error_set(error, "%s/" WEIGHT_INDEX " has no \"weight_map\"; download it again", folder);
    json_t *seen = json_object(), *home;
    const char *name;
    bool ok = true;
    json_object_foreach(homes, name, home) {
        const char *file = json_string_value(home);
        if (file && strncmp(file, "./", 2) == 0) file += 2;
        if (!file || !is_inner_path(file)) {
            ok = error_set(error,
                           "%s/" WEIGHT_INDEX " places %.200s in no file of that folder; download it again",
                           folder, name);
        } else if (!json_object_get(seen, file)) {
            json_object_set_new(seen, file, json_true());
            ok = add_shard(set, folder, file, homes, false, error);
        }
        if (!ok) break;
    }
    json_decref(seen);
    return ok;
}

static int is_shard(const struct dirent *entry) { return is_weight_file(entry->d_name); }

static bool has_shard(const TensorSet *set, const char *file) {
    for (size_t i = 0; i < set->shard_count; i++)
        if (strcmp(set->shards[i].file, file) == 0) return true;
    return false;
}

static void add_spare_shard(TensorSet *set, const char *folder, const char *file, const json_t *homes) {
    size_t count = set->count;
    Error cause;
    if (has_shard(set, file) || add_shard(set, folder, file, homes, true, &cause)) return;
    set->count = count;
    log_warning("Passing over a file that the checkpoint does not list: %s", cause.message);
}

/* `homes` is the index's map, or NULL. */
static bool add_folder(TensorSet *set, const char *folder, const json_t *homes, Error *error) {
    struct dirent **entries;
    int count = scandir(folder, &entries, is_shard, alphasort);
    if (count < 0) return homes || error_set(error, "cannot list %s: %s", folder, strerror(errno));
    bool ok = count > 0 || homes ||
              error_set(error,
                        "%s has no .safetensors file; download the weights in that format "
                        "(.bin, .pt and .gguf are not read), or pass --load-format dummy",
                        folder);
    bool single = false;
    for (int i = 0; i < count; i++) single |= strcmp(entries[i]->d_name, SINGLE_FILE) == 0;
    for (int i = 0; i < count; i++) {
        const char *file = entries[i]->d_name;
        if (homes || (single && strcmp(file, SINGLE_FILE) != 0))
            add_spare_shard(set, folder, file, homes);
        else
            ok = ok && add_shard(set, folder, file, NULL, false, error);
        free(entries[i]);
    }
    free(entries);
    return ok;
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const Tensor *)a)->name, ((const Tensor *)b)->name);
}

static int by_name_and_source(const void *a, const void *b) {
    int order = by_name(a, b);
    return order ? order : (int)((const Tensor *)a)->source - (int)((const Tensor *)b)->source;
}

/* Leaves one tensor of each name. */
static bool sort_tensors(TensorSet *set, Error *error) {
    if (!set->count) return true;
    qsort(set->tensors, set->count, sizeof(Tensor), by_name_and_source);
    Tensor *kept = set->tensors;
    for (const Tensor *next = kept + 1; next < set->tensors + set->count; next++) {
        if (by_name(kept, next) != 0) {
            *++kept = *next;
        } else if (kept->source == next->source) {
            kept->rival_file = next->file;
            if (kept->source != SOURCE_SPARE) return tensor_is_sole(kept, error);
        }
    }
    set->count = (size_t)(kept + 1 - set->tensors);
    return true;
}

bool tensor_is_sole(const Tensor *tensor, Error *error) {
    return !tensor->rival_file ||
           error_set(
               error,
               "%.200s is in both %s and %s; remove the stale file, or name the right one in " WEIGHT_INDEX,
               tensor->name, tensor->file, tensor->rival_file);
}

TensorSet *tensors_open(const char *folder, Error *error) {
    error->message[0] = 0;
    json_t *index = config_read(folder, WEIGHT_INDEX, true, error),
           *homes = json_object_get(index, "weight_map");
    if (error->message[0]) return NULL;
    TensorSet *set = xcalloc(1, sizeof *set);
    bool ok =
        (!index || add_indexed_shards(set, folder, homes, error)) && add_folder(set, folder, homes, error);
    json_decref(index);
    if (ok && sort_tensors(set, error)) return set;
    tensors_close(set);
    return NULL;
}

const Tensor *tensors_all(const TensorSet *set, size_t *count) {
    *count = set->count;
    return set->tensors;
}

const Tensor *tensors_find(const TensorSet *set, const char *name) {
    return set->count ? bsearch(&(Tensor){.name = name}, set->tensors, set->count, sizeof(Tensor), by_name)
                      : NULL;
}

/* Each sample costs a read from the disk, and a large model has over 100,000 tensors. */
uint64_t tensors_fingerprint(const TensorSet *set) {
    enum { MOST_SAMPLES = 512, SAMPLE_BYTES = 256 };
    size_t count = 0, place = 0;
    for (size_t i = 0; i < set->count; i++) count += set->tensors[i].source != SOURCE_SPARE;
    size_t stride = CEIL_DIV(count, MOST_SAMPLES) | 1; /* odd, to meet every kind in a module's run */
    uint64_t hash = 0;
    for (size_t i = 0; i < set->count; i++) {
        const Tensor *tensor = &set->tensors[i];
        if (tensor->source == SOURCE_SPARE) continue;
        hash = XXH64(tensor->name, strlen(tensor->name), hash + tensor->dtype);
        hash = XXH64(tensor->shape, (size_t)MIN(tensor->rank, MAX_RANK) * sizeof *tensor->shape, hash);
        if (place++ % stride || tensor->dtype == DTYPE_OTHER) continue;
        hash = XXH64(tensor->data, MIN(tensor->count * DTYPES[tensor->dtype].bytes, SAMPLE_BYTES), hash);
    }
    return hash;
}

uint64_t tensors_files_hash(const TensorSet *set) {
    uint64_t hash = 0;
    for (const Shard *shard = set->shards; shard < set->shards + set->shard_count; shard++) {
        struct timespec times[] = {shard->modified_at, shard->changed_at};
        hash += XXH64(times, sizeof times, XXH64(shard->file, strlen(shard->file), shard->size));
    }
    return hash;
}

void tensors_keep_evicting(TensorSet *set) { set->evicts = true; }

/* Dropping everything now and then suits any layout, and also catches the neighbours that the kernel maps
 * along with a page. Whatever is still needed comes back from the page cache, or from the disk. */
void tensors_drop_pages(const TensorSet *set) {
    for (const Shard *shard = set->shards; shard < set->shards + set->shard_count; shard++) {
        madvise(shard->bytes, shard->size, MADV_DONTNEED);
        int file = set->evicts ? open(shard->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
        if (file < 0) continue;
        posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
        close(file);
    }
}

void tensors_count_read(TensorSet *set, size_t bytes) {
    size_t interval = MAX(LEAST_DROP_BYTES, set->mapped_bytes / MOST_DROPS);
    if (set->evicts) interval = EVICTION_BYTES; /* each time also throws away what was read ahead */
    size_t before = atomic_fetch_add(&set->read_bytes, bytes);
    if (before / interval != (before + bytes) / interval) tensors_drop_pages(set);
}

void tensors_close(TensorSet *set) {
    if (!set) return;
    for (size_t i = 0; i < set->shard_count; i++) munmap(set->shards[i].bytes, set->shards[i].size);
    arena_free(&set->arena);
    free(set->shards);
    free(set->tensors);
    free(set);
}
