/* Opens the module that gloo_shim.cc is built into. */
#include <dlfcn.h>

#include "backend/cpu/reducer.h"

Reducer *gloo_reducer_open(Peers *peers, Link *link, Error *error) {
    void *module = dlopen("nibble-gloo.so", RTLD_NOW); /* the binary's RPATH leads to it */
    ReducerOpen *open_shim = module ? (ReducerOpen *)dlsym(module, "gloo_shim_open") : NULL;
    if (!open_shim)
        error_format(
            error, "CPUs on several machines need Gloo, but %s; install libgloo-dev, and build nibble again",
            dlerror());
    return open_shim ? open_shim(peers, link, error) : NULL;
}
