/* Where the time of start-up went. */
#include "base/clock.h"
#include "base/log.h"
#include "cli/runtime/runtime.h"

void runtime_lap(Runtime *runtime, const char *name) {
    double now = clock_seconds();
    buffer_printf(&runtime->laps, "%s%s %.2f", runtime->laps.size ? ", " : "", name, now - runtime->lap_at);
    runtime->lap_at = now;
}

void runtime_log_laps(const Runtime *runtime) {
    log_info("Started in %.2f s: %s", runtime->lap_at - runtime->started_at, buffer_text(&runtime->laps));
}
