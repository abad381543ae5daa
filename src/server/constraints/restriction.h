/* Limits on a sequence's tokens that need no grammar: allowed_token_ids, bad_words and thinking_token_budget.
 */
#pragma once

#include "server/request.h"

/* On a worker: the two that every format has; and the budget, once `parsing` is set. */
bool restriction_read(Request *request, const Fields *fields);
bool restriction_read_budget(Request *request, const Fields *fields);

/* Lays them over the constraint that `options` has, if any. That one wins where together they would leave no
 * token. The request must outlive the sequence's last token. */
void restriction_apply(const Request *request, SequenceOptions *options);
