/* nibble bench kernels: opens the output, and leaves the rest to the CUDA back end. */
#include <errno.h>
#include <string.h>

#include "backend/cuda/measure/kernel_bench.h"
#include "cli/commands.h"
#include "cli/runtime/device.h"

bool bench_kernels_run(const Flags *flags, Error *error) {
#ifdef NIBBLE_CUDA
    const char *path = flags_text(flags, "csv");
    KernelBench bench = {.device = device_gpu_options(flags, 0),
                         .only = flags_text(flags, "only"),
                         .sweep = flags_bool(flags, "sweep"),
                         .csv = path ? fopen(path, "w") : stdout};
    if (!bench.csv) return error_set(error, "--csv: cannot write %s: %s", path, strerror(errno));
    bool ok = cuda_bench_kernels(&bench, error);
    if (path && fclose(bench.csv) != 0 && ok)
        return error_set(error, "--csv: cannot write %s: %s", path, strerror(errno));
    return ok;
#else
    (void)flags;
    return error_set(error, "this nibble was built without CUDA, so it has no GPU kernels to time");
#endif
}
