#include "base/region.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

bool region_open(Region *region, size_t bytes, bool huge_pages, const char *purpose, Error *error) {
    void *data =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED)
        return error_set(error, "cannot reserve %.2f GiB for %s: %s; ask for less, or raise `ulimit -v`",
                         gibibytes(bytes), purpose, strerror(errno));
    if (huge_pages) madvise(data, bytes, MADV_HUGEPAGE);
    *region = (Region){data, bytes};
    return true;
}

void region_close(Region *region) {
    if (region->data) munmap(region->data, region->bytes);
    *region = (Region){0};
}
