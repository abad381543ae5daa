/* Opens the module that gloo_shim.cc is built into. */
#include <dlfcn.h>
#include <string.h>

#include "backend/cpu/reducer.h"
#include "base/machine.h"
#include "base/memory.h"

Reducer *gloo_reducer_open(Peers *peers, Link *link, Error *error) {
    char *program = machine_program_path();
    char *path = xasprintf("%.*s/nibble-gloo.so", (int)(strrchr(program, '/') - program), program);
    void *module = dlopen(path, RTLD_NOW);
    ReducerOpen *open_shim = module ? (ReducerOpen *)dlsym(module, "gloo_shim_open") : NULL;
    if (!open_shim)
        error_format(
            error,
            "CPUs on several machines need Gloo, but %s; install libgloo-dev, run make again, and keep "
            "nibble-gloo.so beside nibble",
            dlerror());
    free(program);
    free(path);
    return open_shim ? open_shim(peers, link, error) : NULL;
}
