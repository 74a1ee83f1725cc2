#include "plan/sections.h"

#include <math.h>

static rsp_status cut_runs(const rsp_mask *mask, const rsp_layout *layout, rsp_section_list *sections) {
    const rsp_document *documents = mask->documents.items;
    for (int64_t i = 0, passed = 0; i < layout->run_count; i++) {
        const rsp_run run = layout->by_rank[i];
        for (int64_t j = RSP_FIRST_ABOVE(documents, mask->documents.count, tokens.end, run.start);
             j < mask->documents.count && documents[j].tokens.start < run.end; j++) {
            rsp_range tokens = rsp_intersect(documents[j].tokens, (rsp_range){run.start, run.end});
            RSP_TRY(RSP_PUSH(*sections, (rsp_section){tokens.start, rsp_length(tokens), run.rank,
                                                      .row = passed - layout->first_token[run.rank]}));
            passed += rsp_length(tokens);
        }
    }
    return RSP_OK;
}

rsp_status rsp_find_sections(const rsp_mask *mask, const rsp_layout *layout, rsp_section_list *sections) {
    RSP_TRY(cut_runs(mask, layout, sections));
    rsp_section *all = sections->items;
    rsp_sort_by_start(all, sections->count, sizeof *all);
    const rsp_document *documents = mask->documents.items, *document = documents;
    for (int64_t i = 0; i < sections->count; i++) {
        if (all[i].start >= document->tokens.end) document++;
        int64_t previous = all[i].start > document->tokens.start ? i - 1 : -1;
        if (previous < 0 && document->parent >= 0)
            previous = RSP_FIRST_ABOVE(all, i, start, documents[document->parent].tokens.end - 1) - 1;
        all[i].previous = previous;
        if (previous >= 0) all[previous].is_continued = true;
    }
    return RSP_OK;
}

/* It takes the layer for a gated delta rule with the attention's heads. A section that goes on from another
 * is computed with twice the values, by kernels that are far slower than attention's. */
rsp_status rsp_recurrent_seconds(const rsp_mask *mask, const rsp_layout *layout, const rsp_shape *shape,
                                 const rsp_plan_options *options, const rsp_nodes *nodes, double *seconds) {
    enum { FLOPS_FOR_A_TOKEN_AND_STATE = 200, STATES_FOR_A_CUT = 5, EXCHANGES = 4 };
    double state = (double)(shape->heads * shape->dim * shape->value_dim), *by_rank = NULL;
    rsp_section_list sections = {0};
    rsp_status status;
    *seconds = 0;
    RSP_TRY_OR_DONE(RSP_NEW(by_rank, layout->degree));
    RSP_TRY_OR_DONE(rsp_find_sections(mask, layout, &sections));
    for (int64_t i = 0; i < sections.count; i++) {
        const rsp_section *section = &sections.items[i];
        if (section->previous < 0) continue;
        bool is_near = nodes->of[section->rank] == nodes->of[sections.items[section->previous].rank];
        by_rank[section->rank] +=
            state *
            ((double)section->tokens * FLOPS_FOR_A_TOKEN_AND_STATE / options->flops +
             STATES_FOR_A_CUT * sizeof(float) / (is_near ? options->node_bandwidth : options->bandwidth));
        *seconds = fmax(*seconds, by_rank[section->rank] + EXCHANGES * options->latency);
    }
done:
    free(by_rank);
    free(sections.items);
    return status;
}
