/* Brings back the pages that a hit found below the device. Meanwhile the sequence has its slot but no rows,
 * and its tables have NO_PAGE for what it has yet to ask for. On the engine's thread. */
#pragma once

#include "engine/cache.h"

/* Notes what has arrived. False if the rest will not, or not in time: the sequence must then be detached, and
 * its next lookup finds what is left. */
bool loading_check(Cache *cache, Sequence *sequence);

/* Asks for more, as far as the device has pages ready. */
void loading_ask(Cache *cache, Sequence *sequence);
