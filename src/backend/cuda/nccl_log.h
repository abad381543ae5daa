/* Reads the transports that NCCL chose from its log. */
#pragma once

#include "backend/peers.h"

/* `version` is as NCCL counts it, such as 22809. `log` is what it wrote at level INFO, or empty. */
Link nccl_link_of(int version, const char *log);
