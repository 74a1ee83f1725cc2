/* The collectives, written once above the transport. */
#include "base/integer.h"
#include "comm/group.h"

/* Bruck's algorithm, in place: a rank that has the `held` parts from its own on sends them that far back,
 * which doubles what everybody has. Parts that wrap around the end make a second message. */
rsp_status rsp_all_gather_at(rsp_group *group, void *data, const int64_t *offsets) {
    int degree = group->degree, rank = group->rank;
    for (int64_t held = 1; held < degree; held *= 2) {
        int64_t parts = rsp_min(held, degree - held);
        int behind = (int)((rank - held + degree) % degree), ahead = (int)((rank + held) % degree);
        rsp_transfer *next = group->transfers;
        for (int64_t wrap = 0; wrap <= degree; wrap += degree) {
            int64_t in = offsets[rsp_max(ahead - wrap, 0)],
                    in_end = offsets[rsp_clamp(ahead + parts - wrap, 0, degree)];
            int64_t out = offsets[rsp_max(rank - wrap, 0)],
                    out_end = offsets[rsp_clamp(rank + parts - wrap, 0, degree)];
            RSP_TRY(rsp_start_receive(group, next++, ahead, (char *)data + in, in_end - in));
            RSP_TRY(rsp_start_send(group, next++, behind, (char *)data + out, out_end - out));
        }
        RSP_TRY(rsp_wait(group, group->transfers, next - group->transfers));
    }
    return RSP_OK;
}

rsp_status rsp_broadcast(rsp_group *group, void *data, int64_t bytes) {
    for (int rank = 0; rank <= group->degree; rank++) group->offsets[rank] = rank > 0 ? bytes : 0;
    return rsp_all_gather_at(group, data, group->offsets);
}

rsp_status rsp_all_gather(rsp_group *group, void *data, int64_t count, int64_t element_bytes) {
    for (int rank = 0; rank <= group->degree; rank++)
        group->offsets[rank] = rsp_cut(count, group->degree, rank) * element_bytes;
    return rsp_all_gather_at(group, data, group->offsets);
}

static void add_floats(float *restrict to, const float *restrict from, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i] += from[i];
}

/* A chunk of each slice at a time, so that what arrives is still in the cache when it is added. */
rsp_status rsp_reduce_scatter(rsp_group *group, float *data, int64_t count, float *scratch,
                              int64_t scratch_floats) {
    int degree = group->degree, rank = group->rank;
    int64_t chunk = scratch_floats / degree;
    for (int64_t done = 0; degree > 1 && done < rsp_divide_up(count, degree); done += chunk) {
        int64_t end = rsp_cut(count, degree, rank + 1),
                start = rsp_min(rsp_cut(count, degree, rank) + done, end);
        int64_t own = rsp_min(end - start, chunk), size = sizeof *data;
        rsp_transfer *next = group->transfers;
        for (int peer = 0; peer < degree; peer++) {
            if (peer == rank) continue;
            int64_t their_end = rsp_cut(count, degree, peer + 1),
                    theirs = rsp_min(rsp_cut(count, degree, peer) + done, their_end);
            RSP_TRY(rsp_start_receive(group, next++, peer, scratch + peer * chunk, own * size));
            RSP_TRY(rsp_start_send(group, next++, peer, data + theirs,
                                   rsp_min(their_end - theirs, chunk) * size));
        }
        RSP_TRY(rsp_wait(group, group->transfers, next - group->transfers));
        /* Addition commutes, so adding the sum of the lower ranks to this rank's term keeps the order. */
        for (int peer = 1; peer < rank; peer++) add_floats(scratch, scratch + peer * chunk, own);
        if (rank > 0) add_floats(data + start, scratch, own);
        for (int peer = rank + 1; peer < degree; peer++)
            add_floats(data + start, scratch + peer * chunk, own);
    }
    return RSP_OK;
}

rsp_status rsp_gather_and_sum(rsp_group *group, const uint64_t *tag, double *values, int64_t count) {
    int64_t first = tag != NULL, width = first + count;
    uint64_t *own = group->words + group->rank * width;
    if (tag) *own = *tag;
    for (int64_t i = 0; i < count; i++) memcpy(own + first + i, values + i, sizeof *values);
    RSP_TRY(rsp_all_gather(group, group->words, group->degree, width * (int64_t)sizeof *own));
    for (int64_t i = 0; i < count; i++) {
        values[i] = 0;
        for (int rank = 0; rank < group->degree; rank++) {
            double term;
            memcpy(&term, group->words + rank * width + first + i, sizeof term);
            values[i] += term;
        }
    }
    return RSP_OK;
}

rsp_status rsp_all_reduce(rsp_group *group, double *values, int64_t count) {
    for (int64_t done = 0; done < count; done += RSP_MOST_SUMS)
        RSP_TRY(rsp_gather_and_sum(group, NULL, values + done, rsp_min(count - done, RSP_MOST_SUMS)));
    return RSP_OK;
}
