/* One term of an objective, for a caller that wants its gradients while the logits are still at hand. */
#ifndef RSP_LOSS_OBJECTIVE_H
#define RSP_LOSS_OBJECTIVE_H

#include <ringspan/objective.h>

#include "loss/head.h"

/* What needs no terms to be checked. */
rsp_status rsp_check_objective(const rsp_objective *objective);

/* The gradients by a term's log-prob and entropy, which need only that term's inputs. `objective` has its
 * `step_count`. Under GSPO they lack the policy term, which needs the whole sample. */
rsp_score rsp_term_gradients(const rsp_terms *terms, const rsp_objective *objective,
                             const rsp_loss_inputs *inputs, int64_t term);

#endif
