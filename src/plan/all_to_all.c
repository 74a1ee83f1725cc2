/* The all-to-alls of a Ulysses group: from [own tokens, all heads] to [the group's tokens, own heads] before
 * attention, and back after it. A group of one rank sends nothing. */
#include "plan/planner.h"

static rsp_view member_rows(const rsp_planner *p, rsp_view gathered, int64_t member) {
    return rsp_view_tokens(gathered, rsp_tokens_of(p->layout, (rsp_range){p->members.start, member}),
                           rsp_layout_tokens(p->layout, (int)member));
}

static rsp_view member_heads(const rsp_planner *p, rsp_view own, int64_t member) {
    return rsp_view_heads(own, rsp_heads_of(&p->groups, p->shape, member));
}

static rsp_view take_like(rsp_planner *p, rsp_view view, rsp_type type) {
    return rsp_take_scratch(p->pass, type, view.tokens, view.heads, view.width);
}

rsp_view rsp_gathered_result(rsp_planner *p, rsp_view own, rsp_type type) {
    if (rsp_length(p->members) == 1 && type == own.type) return own;
    return rsp_take_scratch(p->pass, type, rsp_tokens_of(p->layout, p->members), rsp_length(p->heads),
                            own.width);
}

rsp_status rsp_add_all_to_all_in(rsp_planner *p, rsp_view own, rsp_view *gathered) {
    *gathered = rsp_gathered_result(p, own, own.type);
    if (rsp_length(p->members) == 1) return RSP_OK;
    int64_t first_transfer = p->pass->transfers;
    for (int64_t member = p->members.start; member < p->members.end; member++) {
        rsp_view theirs = member_heads(p, own, member), rows = member_rows(p, *gathered, member);
        rsp_view packed = member == p->rank ? rows : take_like(p, theirs, own.type);
        RSP_TRY(rsp_add_copy(p->pass, packed, theirs));
        if (member == p->rank) continue;
        RSP_TRY(rsp_add_transfer(p->pass, RSP_RECEIVE, member, rows));
        RSP_TRY(rsp_add_transfer(p->pass, RSP_SEND, member, packed));
    }
    return rsp_add_launch(p->pass, first_transfer);
}

rsp_status rsp_add_all_to_all_out(rsp_planner *p, rsp_view gathered, rsp_view own) {
    if (rsp_length(p->members) == 1) return rsp_add_copy(p->pass, own, gathered);
    if (gathered.type != own.type) {
        rsp_view narrowed = take_like(p, gathered, own.type);
        RSP_TRY(rsp_add_copy(p->pass, narrowed, gathered));
        gathered = narrowed;
    }
    int64_t first_transfer = p->pass->transfers, first_byte = p->pass->buffer_bytes[RSP_SCRATCH];
    for (int unpacking = 0; unpacking < 2; unpacking++) {
        int64_t used = first_byte;
        for (int64_t member = p->members.start; member < p->members.end; member++) {
            rsp_view theirs = member_heads(p, own, member), rows = member_rows(p, gathered, member);
            rsp_view packed = member == p->rank ? rows
                                                : rsp_take_view(p->pass, RSP_SCRATCH, &used, own.type,
                                                                theirs.tokens, theirs.heads, own.width);
            if (unpacking) {
                RSP_TRY(rsp_add_copy(p->pass, theirs, packed));
            } else if (member != p->rank) {
                RSP_TRY(rsp_add_transfer(p->pass, RSP_RECEIVE, member, packed));
                RSP_TRY(rsp_add_transfer(p->pass, RSP_SEND, member, rows));
            }
        }
        if (unpacking) break;
        RSP_TRY(rsp_add_launch(p->pass, first_transfer));
        RSP_TRY(rsp_add_wait(p->pass, (rsp_range){first_transfer, p->pass->transfers}));
    }
    return RSP_OK;
}
