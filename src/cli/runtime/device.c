#include "cli/runtime/device.h"

#include <glob.h>
#include <string.h>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/plan/cache_size.h"
#include "base/buffer.h"
#include "base/machine.h"
#include "base/memory.h"

static bool file_starts(const char *folder, const char *name, const char *prefix) {
    char *path = xasprintf("%s/%s", folder, name);
    Buffer text = {0};
    Error unused;
    bool found =
        buffer_read_file(&text, path, &unused) && !strncmp(buffer_text(&text), prefix, strlen(prefix));
    buffer_free(&text);
    free(path);
    return found;
}

static glob_t find_paths(const char *root, const char *pattern) {
    char *full = xasprintf("%s%s", root, pattern);
    glob_t paths = {0};
    glob(full, 0, NULL, &paths);
    free(full);
    return paths;
}

bool device_gpu_present(const char *root) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && (!*visible || strcmp(visible, "-1") == 0)) return false;

    /* Sandboxes hide the PCI bus, and WSL has only a library to show for its GPU. */
    glob_t nodes = find_paths(root, "/dev/nvidia[0-9]*"),
           wsl = find_paths(root, "/usr/lib/wsl/lib/libcuda.so*");
    bool found = nodes.gl_pathc + wsl.gl_pathc > 0;
    globfree(&nodes);
    globfree(&wsl);

    /* Without a driver there are no nodes. Class 3 is a display controller, compute cards included. */
    glob_t bus = find_paths(root, "/sys/bus/pci/devices/*");
    for (size_t i = 0; !found && i < bus.gl_pathc; i++)
        found =
            file_starts(bus.gl_pathv[i], "vendor", "0x10de") && file_starts(bus.gl_pathv[i], "class", "0x03");
    globfree(&bus);
    return found;
}

static Backend *open_gpu(const CudaOptions *options, Gpu *card, Error *error) {
#ifdef NIBBLE_CUDA
    return cuda_backend_open(options, card, error);
#else
    (void)options;
    (void)card;
    error_format(error,
                 "this nibble was built without CUDA; install the CUDA toolkit, 12.8 or newer, and run "
                 "make again");
    return NULL;
#endif
}

bool device_invariant(const Flags *flags) {
    const char *variable = getenv("VLLM_BATCH_INVARIANT");
    if (flags_given(flags, "batch-invariant")) return flags_bool(flags, "batch-invariant");
    return variable && *variable && strcmp(variable, "0") != 0;
}

static SlotHome wanted_slots(const Flags *flags) {
    if (flags_bool(flags, "disable-custom-all-reduce")) return SLOTS_NOWHERE;
    if (flags_is(flags, "all-reduce-memory", "peer")) return SLOTS_IN_PEERS;
    return flags_is(flags, "all-reduce-memory", "host") ? SLOTS_IN_HOST : SLOTS_ANYWHERE;
}

static int imitated_ranks(const Flags *flags) {
    const char *ranks = flags_text(flags, "imitate-ranks");
    return ranks ? (int)strtol(ranks, NULL, 10) : 0;
}

CudaOptions device_gpu_options(const Flags *flags, int index) {
    CudaOptions options = {.gpu = {.kernel = flags_text(flags, "kernel"),
                                   .invariant = device_invariant(flags),
                                   .imitated_shared_bytes = (int)flags_int(flags, "imitate-shared-memory")},
                           .index = index};
    if (!flags_has(flags, "tensor-parallel-size")) return options;
    options.slots = wanted_slots(flags);
    options.gpu.imitated_ranks = imitated_ranks(flags);
    options.always_halves = flags_bool(flags, "enable-dbo");
    if (options.always_halves || !flags_given(flags, "enable-dbo"))
        options.gpu.halving_rows =
            MAX(LEAST_HALVED_ROWS, (int)flags_int(flags, "dbo-prefill-token-threshold"));
    return options;
}

/* Whether --device, or with `auto` the machine, says so. */
static bool wants_gpu(const Flags *flags) {
    return flags_is(flags, "device", "auto") ? device_gpu_present("") : flags_is(flags, "device", "cuda");
}

bool device_open(Device *device, const Flags *flags, Place place, Error *error) {
    if (flags_has(flags, "gpu") && flags_given(flags, "gpu"))
        return error_set(error, "--gpu only names a card to plan for; add --dry-run, or choose among this "
                                "machine's GPUs with --device-ids");
    bool automatic = flags_is(flags, "device", "auto");
    device->gpu = wants_gpu(flags);
    if (!device->gpu && flags_has(flags, "imitate-ranks") && imitated_ranks(flags))
        return error_set(error, "--imitate-ranks needs a GPU; leave it out");
    if (!device->gpu) {
        /* The order in which Gloo adds more than two terms depends on the size of the step. */
        if (device_invariant(flags) && place.ranks > MAX(2, place.local_ranks))
            return error_set(error,
                             "--batch-invariant is on, but CPUs on several machines keep to it only with two "
                             "ranks, not %d; turn it off, or lower --tensor-parallel-size",
                             place.ranks);
        CpuOptions options = {.threads = (int)flags_int(flags, "threads"),
                              .isa = flags_text(flags, "cpu-isa")};
        if (!options.threads) options.threads = MAX(machine_processors("") / place.local_ranks, 1);
        device->backend = cpu_backend_open(&options, error);
        return device->backend || error_wrap(error, "--cpu-isa");
    }
    Error why;
    CudaOptions options = device_gpu_options(flags, place.local_rank);
    device->backend = open_gpu(&options, &device->card, &why);
    return device->backend ||
           error_set(error, "%s: %s. To run on the CPU instead, pass --device cpu",
                     automatic ? "this machine has an NVIDIA GPU, but it cannot be used" : "--device cuda",
                     why.message);
}

bool device_open_for_planning(Device *device, const Flags *flags, size_t gpu_bytes, Place place,
                              Error *error) {
    const char *name = flags_text(flags, "gpu");
    if (!name && !gpu_bytes)
        return device_open(device, flags, place, error) ||
               error_wrap(error, "pass --gpu to plan for a card that is not here");
    *device = (Device){.gpu = true, .card = gpu_of_size(gpu_bytes, flags_is(flags, "kernel", "wgmma"))};
    if (name && !gpu_by_name(name, &device->card, error)) return error_wrap(error, "--gpu");
    if (gpu_bytes) {
        size_t in_use = device->card.total_bytes - device->card.free_bytes;
        device->card.total_bytes = gpu_bytes;
        device->card.free_bytes = gpu_bytes - MIN(gpu_bytes, in_use);
    }
    CudaOptions options = device_gpu_options(flags, 0);
    return gpu_configure(&device->card, &options.gpu, error);
}

double device_memory_share(const Device *device, const Flags *flags) {
    double share = flags_real(flags, "gpu-memory-utilization");
    return device->gpu && !flags_given(flags, "gpu-memory-utilization")
               ? gpu_default_memory_share(&device->card, share)
               : share;
}
