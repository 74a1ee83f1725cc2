/* How a kernel reads its work list. A task is an item for one query head, or for all of a KV head's. */
#ifndef RSP_CUDA_KERNELS_TASKS_CUH
#define RSP_CUDA_KERNELS_TASKS_CUH

#include "cuda/kernels/instance.cuh"

namespace {

struct task {
    rsp_item item;
    int head, end_head, kv_head;
};

struct tile {
    int head, strip, column, bitmap;
    int tiles_left; /* in its strip */
};

template <rsp_side OWN> __host__ DEVICE int count_tasks(const arguments &a) {
    return a.item_counts[OWN] *
           static_cast<int>(OWN == RSP_KEYS && a.one_task_per_kv_head ? a.k.heads : a.q.heads);
}

/* A KV head's tasks run together, so that its keys stay in L2, and the most costly first. A rank may have
 * only some of the query heads of its first and its last KV head. */
template <rsp_side OWN> DEVICE task task_of(const arguments &a, int number) {
    const bool is_whole = OWN == RSP_KEYS && a.one_task_per_kv_head;
    const int items = a.item_counts[OWN], missing = a.first_head % a.heads_per_kv;
    const int kv_head = is_whole ? number / items : (number / items + missing) / a.heads_per_kv;
    const int first = max(kv_head * a.heads_per_kv - missing, 0);
    const int end = min((kv_head + 1) * a.heads_per_kv - missing, static_cast<int>(a.q.heads));
    if (is_whole) return {a.items[OWN][number % items], first, end, kv_head};
    const int place = number - first * items, head = first + place % (end - first);
    return {a.items[OWN][place / (end - first)], head, head + 1, kv_head};
}

DEVICE tile first_of_strip(const arguments &a, int head, int strip) {
    return {head, strip, a.strips[strip].column, a.strips[strip].bitmap, a.strips[strip].tiles - 1};
}

DEVICE tile first_tile(const arguments &a, const task &t) {
    return first_of_strip(a, t.head, t.item.first_strip);
}

DEVICE bool is_last(const task &t, const tile &at) {
    return at.tiles_left == 0 && at.strip + 1 == t.item.end_strip && at.head + 1 == t.end_head;
}

template <int COLUMNS> DEVICE tile next_tile(const arguments &a, const task &t, const tile &at) {
    if (at.tiles_left > 0) return {at.head, at.strip, at.column + COLUMNS, at.bitmap, at.tiles_left - 1};
    const bool has_strips = at.strip + 1 < t.item.end_strip;
    return first_of_strip(a, at.head + !has_strips, has_strips ? at.strip + 1 : t.item.first_strip);
}

} // namespace

#endif
