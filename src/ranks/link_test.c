#include "ranks/link_test.h"

#include <glob.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/mix.h"

/* Libraries send small and large sums in different ways, so both are tried. */
enum { LARGE_FLOATS = 1 << 18, SMALL_REPEATS = 32, LARGE_REPEATS = 4 };

static const char ADVICE[] =
    "check the cables and firewalls between machines, and the IOMMU and ACS settings between GPUs";

typedef struct {
    Team *team;
    Peers *peers;
    Backend *backend;
    float *values;
    bool retry; /* there is a safer link to fall back on */
} Trial;

/* Small, so that every sum is exact even in 16 bits. */
static float term(Place place, int rank, int i) {
    return (float)(mix64((uint64_t)i * place.ranks + rank) & 3);
}

static void reduce(const Trial *trial, int count, int repeats) {
    Error error;
    if (!trial->backend->reduce(trial->backend, trial->values, count, repeats, &error))
        trial->peers->fail(trial->peers, error.message);
}

static void check_sums(const Trial *trial, int count) {
    Place place = trial->peers->place;
    for (int i = 0; i < count; i++) trial->values[i] = term(place, place.rank, i);
    reduce(trial, count, 1);
    bool right = true, all_right[MAX_RANKS];
    for (int i = 0; i < count; i++) {
        float sum = 0;
        for (int rank = 0; rank < place.ranks; rank++) sum += term(place, rank, i);
        right &= trial->values[i] == sum;
    }
    team_exchange(trial->team, &right, sizeof right, all_right);
    for (int rank = 0; place.rank == 0 && rank < place.ranks; rank++) {
        if (all_right[rank]) continue;
        Error verdict;
        error_format(&verdict, "rank %d got wrong sums in the test of the link; %s", rank, ADVICE);
        team_fail(trial->team, verdict.message, trial->retry);
    }
}

/* Returns the seconds of one reduction. */
static double try_size(const Trial *trial, int count, int repeats) {
    check_sums(trial, count);
    memset(trial->values, 0, count * sizeof(float));
    double start = clock_seconds();
    reduce(trial, count, repeats);
    return (clock_seconds() - start) / repeats;
}

static bool has_rdma_devices(void) {
    glob_t paths = {0};
    bool found = glob("/sys/class/infiniband/*", 0, NULL, &paths) == 0;
    globfree(&paths);
    return found;
}

bool link_test(Team *team, Peers *peers, Backend *backend, LinkSurvey *survey, double seconds, Error *error) {
    Trial trial = {.team = team, .peers = peers, .backend = backend, .retry = backend->safer_link != NULL};
    team_time(team, (Activity){seconds, "the test of the link", ADVICE, trial.retry});
    Link link;
    if (!backend->connect(backend, peers, &link, error)) return false;
    trial.values = xcalloc(MAX(survey->hidden, LARGE_FLOATS), sizeof(float));
    double small = try_size(&trial, survey->hidden, SMALL_REPEATS);
    double large = try_size(&trial, LARGE_FLOATS, LARGE_REPEATS);
    free(trial.values);
    buffer_printf(&survey->report,
                  "Link: %s; a reduction takes %.0f us for one token, and %.0f us for %d values\n",
                  link.transport, 1e6 * small, 1e6 * large, LARGE_FLOATS);
    if (link.forgoes_rdma && has_rdma_devices())
        log_warning(
            "The link uses sockets, though this machine has RDMA devices, which are several times as fast; "
            "install libibverbs, pass /dev/infiniband into a container, and check NCCL_IB_DISABLE and "
            "NCCL_IB_HCA");
    bool ok = !backend->survey_link || backend->survey_link(backend, survey, error);
    team_time(team, (Activity){0});
    return ok;
}
