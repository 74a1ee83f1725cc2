/* Records each rank's phases and waits, and has rank 0 write them to the file of --trace. */
#include "engine/timeline.h"

#include "base/clock.h"
#include "base/integer.h"
#include "os/file.h"

static void record(timeline *t, interval done) {
    done.start -= t->origin, done.end -= t->origin;
    if (t->status == RSP_OK) t->status = RSP_PUSH(t->intervals, done);
}

static void record_wait(void *context, double start, double end) {
    timeline *t = context;
    if (t->phase.name[0]) record(t, (interval){start, end, "waiting"});
}

static rsp_status start_file(timeline *t) {
    RSP_TRY(folder_make_parent(t->path));
    RSP_TRY(file_create(t->path, &t->stream));
    for (int rank = 0; rank < rsp_group_degree(t->group); rank++)
        fprintf(t->stream,
                "%s\n{\"ph\": \"M\", \"name\": \"thread_name\", \"pid\": 1, \"tid\": %d, \"args\": "
                "{\"name\": \"rank %d\"}}",
                rank ? "," : "[", rank + 1, rank);
    return RSP_OK;
}

/* Machines' clocks differ, so each rank counts from the moment that they all agreed. */
rsp_status timeline_open(timeline *t, device *d, const char *path) {
    rsp_group *group = d->group;
    *t = (timeline){.group = path ? group : NULL, .device = d, .path = path};
    if (!path) return RSP_OK;
    rsp_status status = RSP_NEW(t->counts, rsp_group_degree(group));
    RSP_TRY(rsp_group_agree(group, status == RSP_OK && rsp_group_rank(group) == 0 ? start_file(t) : status));
    t->origin = rsp_seconds();
    rsp_group_on_wait(group, record_wait, t);
    return RSP_OK;
}

void timeline_close(timeline *t) {
    if (t->group) rsp_group_on_wait(t->group, NULL, NULL);
    if (t->stream) fputs("\n]\n", t->stream), fclose(t->stream);
    free(t->intervals.items);
    free(t->counts);
}

void timeline_mark(timeline *t, const char *name, int64_t index) {
    if (!t || !t->group) return;
    t->device->finish(t->device); /* whose failure aborts the group */
    t->phase.end = rsp_seconds();
    if (t->phase.name[0]) record(t, t->phase);
    t->phase.start = t->phase.end;
    snprintf(t->phase.name, sizeof t->phase.name, index < 0 ? "%s" : "%s %" PRId64, name, index);
}

static void write_intervals(const timeline *t, int rank, int64_t count) {
    for (const interval *s = t->intervals.items; s < t->intervals.items + count && s->name[0]; s++)
        fprintf(t->stream,
                ",\n{\"ph\": \"X\", \"name\": \"%s\", \"pid\": 1, \"tid\": %d, \"ts\": %" PRId64
                ", \"dur\": %" PRId64 "}",
                s->name, rank + 1, (int64_t)(s->start * 1e6),
                (int64_t)(s->end * 1e6) - (int64_t)(s->start * 1e6));
}

/* Rank 0 receives one rank's intervals at a time into its own list. Shorter lists are padded with nameless
 * intervals. */
rsp_status timeline_flush(timeline *t) {
    rsp_group *group = t->group;
    if (!group) return RSP_OK;
    timeline_mark(t, "", -1);
    int64_t own = t->intervals.count, most = 0;
    t->counts[rsp_group_rank(group)] = own;
    RSP_TRY(rsp_all_gather(group, t->counts, rsp_group_degree(group), sizeof *t->counts));
    for (int rank = 0; rank < rsp_group_degree(group); rank++) most = rsp_max(most, t->counts[rank]);
    t->intervals.count = 0;
    RSP_TRY(rsp_group_agree(group, t->status == RSP_OK ? RSP_RESERVE(t->intervals, most) : t->status));
    if (most > own) memset(t->intervals.items + own, 0, (size_t)(most - own) * sizeof(interval));

    rsp_transfer transfer;
    int64_t bytes = most * (int64_t)sizeof(interval);
    if (rsp_group_rank(group) > 0) {
        RSP_TRY(rsp_start_send(group, &transfer, 0, t->intervals.items, bytes));
        RSP_TRY(rsp_wait(group, &transfer, 1));
        return rsp_group_agree(group, RSP_OK);
    }
    for (int rank = 0; rank < rsp_group_degree(group); rank++) {
        RSP_TRY(rsp_start_receive(group, &transfer, rank, t->intervals.items, rank > 0 ? bytes : 0));
        RSP_TRY(rsp_wait(group, &transfer, 1));
        write_intervals(t, rank, most);
    }
    return rsp_group_agree(group, fflush(t->stream) == 0 ? RSP_OK : FILE_FAIL("write to", t->path));
}
