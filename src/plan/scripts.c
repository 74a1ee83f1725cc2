#include "plan/scripts.h"

#include "plan/cost.h"

static double seconds_of(const rsp_plan *plan, bool backward, const rsp_step *step, double flops) {
    const rsp_pass *pass = backward ? &plan->backward : &plan->forward;
    int64_t pairs = 0;
    for (int64_t i = step->items.start; i < step->items.end; i++)
        pairs += rsp_block_work(&pass->blocks.items[i]);
    double heads = (double)pass->views.items[step->views.start].heads;
    return (double)pairs * heads * rsp_pair_flops(&plan->shape, backward) / flops;
}

/* A counting sort, which keeps the order in which two ranks match their transfers. */
static rsp_status sort_by_peer(rsp_script *script, int64_t degree) {
    int32_t *starts;
    RSP_TRY(RSP_NEW(script->by_peer, script->transfer_count));
    RSP_TRY(RSP_NEW(starts, 2 * degree + 1));
    const rsp_scripted_transfer *all = script->transfers;
    for (int64_t i = 0; i < script->transfer_count; i++) starts[all[i].is_send * degree + all[i].peer + 1]++;
    for (int64_t i = 0; i < 2 * degree; i++) starts[i + 1] += starts[i];
    script->receive_count = starts[degree];
    for (int32_t i = 0; i < script->transfer_count; i++)
        script->by_peer[starts[all[i].is_send * degree + all[i].peer]++] = i;
    free(starts);
    return RSP_OK;
}

rsp_status rsp_script_write(const rsp_plan *plan, bool backward, double flops, rsp_script *script) {
    const rsp_pass *pass = backward ? &plan->backward : &plan->forward;
    RSP_TRY(RSP_NEW(script->transfers, pass->transfers));
    int32_t launched = 0;
    for (int64_t i = 0; i < pass->steps.count; i++) {
        const rsp_step *step = &pass->steps.items[i];
        rsp_action action = {.kind = step->kind};
        switch (step->kind) {
        case RSP_SEND:
        case RSP_RECEIVE:
            script->transfers[script->transfer_count++] = (rsp_scripted_transfer){
                .exchange = launched,
                .bytes = (float)rsp_length(rsp_view_bytes(pass->views.items[step->views.start])),
                .peer = (int16_t)step->peer,
                .is_send = step->kind == RSP_SEND};
            continue;
        case RSP_ATTEND: action.seconds = seconds_of(plan, backward, step, flops); break;
        case RSP_LAUNCH: action.exchanges = ++launched; break;
        case RSP_WAIT: action.exchanges = script->transfers[step->items.end - 1].exchange + 1; break;
        default: continue;
        }
        RSP_TRY(RSP_PUSH(script->actions, action));
    }
    return sort_by_peer(script, plan->degree);
}

void rsp_script_free(rsp_script *script) {
    free(script->actions.items);
    free(script->transfers);
    free(script->by_peer);
}

/* Senders come in ascending order, so each rank's receives are matched in the order of `by_peer`. */
static bool match(rsp_script *scripts, int degree, int64_t *matched) {
    for (int rank = 0; rank < degree; rank++) {
        for (int64_t i = scripts[rank].receive_count; i < scripts[rank].transfer_count; i++) {
            rsp_scripted_transfer *send = &scripts[rank].transfers[scripts[rank].by_peer[i]];
            const rsp_script *peer = &scripts[send->peer];
            if (matched[send->peer] == peer->receive_count) return false;
            send->partner = peer->by_peer[matched[send->peer]++];
            rsp_scripted_transfer *receive = &peer->transfers[send->partner];
            if (receive->peer != rank || receive->bytes != send->bytes) return false;
            receive->partner = scripts[rank].by_peer[i];
        }
    }
    for (int rank = 0; rank < degree; rank++)
        if (matched[rank] < scripts[rank].receive_count) return false;
    return true;
}

rsp_status rsp_scripts_match(rsp_script *scripts, int degree) {
    int64_t *matched;
    RSP_TRY(RSP_NEW(matched, degree));
    bool all_match = match(scripts, degree, matched);
    free(matched);
    return all_match
               ? RSP_OK
               : RSP_FAIL(RSP_INVALID, "the plans' transfers do not match; make all from the same arguments");
}
