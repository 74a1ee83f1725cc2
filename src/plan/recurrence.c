/* Every rank goes through all sections in the same order, and keeps the moves in which it has a part. */
#include "plan/recurrence.h"

/* A section's number in its rank's tables. */
typedef struct numbers {
    int64_t resuming, continued;
} numbers;

/* A section in its tree: a document with all that continue it. */
typedef struct member {
    numbers number;
    int64_t next, last; /* the tree's next section, or 0; in its first section, its last so far */
    int64_t root;
    int64_t scan_row; /* of its end, in the part that is being planned */
} member;

/* A row of a rank's table. */
typedef struct place {
    int64_t rank, row;
} place;

typedef struct planner {
    int64_t rank;
    rsp_section_list sections;
    member *members; /* by section */
    struct {
        numbers counts;
        int64_t scan_rows;
        int64_t last_root; /* of the latest tree that it was seen to hold a part of, plus 1 */
    } * ranks;
    RSP_LIST(int64_t) holders;
    rsp_recurrence *made;
} planner;

static rsp_status add_move(const planner *p, rsp_row_route *route, place from, place to, int64_t rows) {
    if (from.rank == p->rank) RSP_TRY(RSP_PUSH(route->sends, (rsp_move){to.rank, from.row, rows}));
    return to.rank == p->rank ? RSP_PUSH(route->receives, (rsp_move){from.rank, to.row, rows}) : RSP_OK;
}

static rsp_status number_sections(planner *p) {
    for (int64_t i = 0; i < p->sections.count; i++) {
        const rsp_section *section = &p->sections.items[i];
        numbers *counts = &p->ranks[section->rank].counts;
        bool resumes = section->previous >= 0;
        int64_t root = resumes ? p->members[section->previous].root : i;
        p->members[i] = (member){*counts, .last = i, .root = root};
        if (resumes) p->members[p->members[root].last].next = i, p->members[root].last = i;
        counts->resuming += resumes, counts->continued += section->is_continued;
        p->made->has_cuts |= resumes;
        if (section->rank == p->rank) RSP_TRY(RSP_PUSH(p->made->sections, *section));
    }
    return RSP_OK;
}

/* Short sections leave the inputs before a section with several owners. */
static rsp_status add_halos(const planner *p, int64_t history) {
    const rsp_section *all = p->sections.items;
    for (int64_t i = 0; i < p->sections.count; i++) {
        for (int64_t j = all[i].previous, missing = history; j >= 0 && missing > 0; j = all[j].previous) {
            int64_t rows = rsp_min(missing, all[j].tokens);
            missing -= rows;
            RSP_TRY(add_move(p, &p->made->halo, (place){all[j].rank, all[j].row + all[j].tokens - rows},
                             (place){all[i].rank, p->members[i].number.resuming * history + missing}, rows));
        }
    }
    p->made->halo.rows = p->ranks[p->rank].counts.resuming * history;
    return RSP_OK;
}

/* What `scanner` does for some heads of a tree. */
static rsp_status add_part(planner *p, int64_t root, int64_t scanner, rsp_range part, int64_t heads) {
    rsp_recurrence *made = p->made;
    int64_t i = root, rows = rsp_length(part);
    do {
        const rsp_section *section = &p->sections.items[i];
        member *m = &p->members[i];
        bool resumes = section->previous >= 0;
        place before = {scanner, resumes ? p->members[section->previous].scan_row : 0};
        if (resumes)
            RSP_TRY(add_move(p, &made->starts, before,
                             (place){section->rank, m->number.resuming * heads + part.start}, rows));
        if (!section->is_continued) continue;
        m->scan_row = p->ranks[scanner].scan_rows, p->ranks[scanner].scan_rows += rows;
        place held = {section->rank, m->number.continued * heads + part.start}, end = {scanner, m->scan_row};
        RSP_TRY(add_move(p, &made->ends, held, end, rows));
        if (resumes) RSP_TRY(add_move(p, &made->transitions, held, end, rows));
        if (resumes && scanner == p->rank)
            RSP_TRY(RSP_PUSH(made->scan, (rsp_scan_step){end.row, before.row, rows}));
    } while ((i = p->members[i].next) != 0);
    return RSP_OK;
}

static rsp_status add_tree(planner *p, int64_t root, int64_t heads) {
    int64_t i = root;
    p->holders.count = 0;
    do {
        int64_t rank = p->sections.items[i].rank;
        if (p->ranks[rank].last_root != root + 1) RSP_TRY(RSP_PUSH(p->holders, rank));
        p->ranks[rank].last_root = root + 1;
    } while ((i = p->members[i].next) != 0);
    if (p->ranks[p->rank].last_root != root + 1) return RSP_OK;
    int64_t parts = rsp_min(heads, p->holders.count);
    for (int64_t part = 0; part < parts; part++)
        RSP_TRY(add_part(p, root, p->holders.items[part * p->holders.count / parts],
                         (rsp_range){rsp_cut(heads, parts, part), rsp_cut(heads, parts, part + 1)}, heads));
    return RSP_OK;
}

static rsp_status plan(planner *p, const rsp_mask *mask, const rsp_layout *layout, int64_t history,
                       int64_t heads) {
    RSP_TRY(rsp_find_sections(mask, layout, &p->sections));
    RSP_TRY(RSP_NEW(p->members, p->sections.count));
    RSP_TRY(RSP_NEW(p->ranks, layout->degree));
    RSP_TRY(number_sections(p));
    RSP_TRY(add_halos(p, history));
    for (int64_t i = 0; i < p->sections.count && heads > 0; i++)
        if (p->members[i].root == i && p->sections.items[i].is_continued) RSP_TRY(add_tree(p, i, heads));
    p->made->ends.rows = p->made->transitions.rows = p->ranks[p->rank].scan_rows;
    p->made->starts.rows = p->ranks[p->rank].counts.resuming * heads;
    return RSP_OK;
}

rsp_status rsp_recurrence_create(const rsp_mask *mask, const rsp_layout *layout, int rank, int64_t history,
                                 int64_t heads, rsp_recurrence **recurrence) {
    RSP_TRY(RSP_NEW(*recurrence, 1));
    planner p = {rank, .made = *recurrence};
    rsp_status status = plan(&p, mask, layout, history, heads);
    free(p.sections.items);
    free(p.members);
    free(p.ranks);
    free(p.holders.items);
    if (status != RSP_OK) rsp_recurrence_destroy(*recurrence), *recurrence = NULL;
    return status;
}

static void free_route(const rsp_row_route *route) { free(route->sends.items), free(route->receives.items); }

void rsp_recurrence_destroy(rsp_recurrence *recurrence) {
    if (!recurrence) return;
    free(recurrence->sections.items);
    free(recurrence->scan.items);
    free_route(&recurrence->halo);
    free_route(&recurrence->ends);
    free_route(&recurrence->transitions);
    free_route(&recurrence->starts);
    free(recurrence);
}
