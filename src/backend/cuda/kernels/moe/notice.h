/* How fetch_experts tells direct_up, while both run, where the experts' gate and up matrices are. */
#pragma once

#include <stdint.h>

enum { NOT_ARRIVED = -1, PLACE_BYTES = 256 };

/* Of one of a token's top-k experts. A miss's notice is posted again once all gate and up matrices are there.
 */
typedef struct __attribute__((aligned(8))) {
    uint16_t layer; /* from 1. Every launch overwrites all notices, so one with the reader's layer is new */
    uint16_t expert : 15, missed : 1;
    int32_t place; /* in PLACE_BYTES from NoticeBoard.origin, or NOT_ARRIVED */
} ExpertNotice;

enum { NOTICE_TOKENS = 4, NOTICES_PER_TOKEN = 8, NOTICE_COUNT = NOTICE_TOKENS * NOTICES_PER_TOKEN };

typedef struct {
    ExpertNotice *notices; /* [NOTICE_TOKENS][NOTICES_PER_TOKEN] */
    uint8_t *origin;
    int layer; /* of this launch */
} NoticeBoard;
