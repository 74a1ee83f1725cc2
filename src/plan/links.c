#include "plan/links.h"

#include <math.h>

static void play_match(rsp_timers *timers, int64_t match) {
    int32_t left = timers->winners[2 * match], right = timers->winners[2 * match + 1];
    timers->winners[match] = timers->times[right] < timers->times[left] ? right : left;
}

rsp_status rsp_timers_init(rsp_timers *timers, int64_t count) {
    timers->count = count;
    RSP_TRY(RSP_NEW(timers->times, count));
    RSP_TRY(RSP_NEW(timers->winners, 2 * count));
    for (int64_t i = 0; i < count; i++) timers->times[i] = INFINITY, timers->winners[count + i] = (int32_t)i;
    for (int64_t match = count - 1; match > 0; match--) play_match(timers, match);
    return RSP_OK;
}

void rsp_timers_free(rsp_timers *timers) {
    free(timers->times);
    free(timers->winners);
}

void rsp_timers_set(rsp_timers *timers, int64_t timer, double time) {
    timers->times[timer] = time;
    for (int64_t match = (timers->count + timer) / 2; match > 0; match /= 2) {
        int32_t before = timers->winners[match];
        play_match(timers, match);
        if (timers->winners[match] == before && before != timer) return;
    }
}

rsp_status rsp_link_add(rsp_link *link, double now, double seconds, int64_t transfer) {
    if (link->flows.count > 0) link->served += (now - link->updated) / (double)link->flows.count;
    link->updated = now, link->busy += seconds;
    rsp_flow flow = {link->served + seconds, transfer};
    RSP_TRY(RSP_PUSH(link->flows, flow));
    rsp_flow *heap = link->flows.items;
    int64_t at = link->flows.count - 1;
    for (; at > 0 && heap[(at - 1) / 2].done_at > flow.done_at; at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = flow;
    return RSP_OK;
}

double rsp_link_next_end(const rsp_link *link) {
    if (link->flows.count == 0) return INFINITY;
    return link->updated + fmax(link->flows.items[0].done_at - link->served, 0) * (double)link->flows.count;
}

int64_t rsp_link_pop(rsp_link *link) {
    rsp_flow *heap = link->flows.items, first = heap[0];
    link->updated = rsp_link_next_end(link), link->served = first.done_at;
    int64_t count = --link->flows.count, at = 0;
    for (int64_t child = 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && heap[child + 1].done_at < heap[child].done_at;
        if (heap[child].done_at >= heap[count].done_at) break;
        heap[at] = heap[child];
    }
    heap[at] = heap[count];
    return first.transfer;
}
