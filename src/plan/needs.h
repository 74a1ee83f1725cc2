/* Which keys one rank reads from whom and gives to whom. Reader and owner work out the same list apart. */
#ifndef RSP_PLAN_NEEDS_H
#define RSP_PLAN_NEEDS_H

#include "plan/team.h"

/* Consecutive keys, and the row of the first: in the owner's shard, or in a buffer. */
typedef struct rsp_piece {
    rsp_range keys;
    int64_t row;
} rsp_piece;
typedef RSP_LIST(rsp_piece) rsp_piece_list;

/* What one owner has that one team sees, in the order of the owner's rows. */
typedef struct rsp_parcel {
    rsp_range pieces;
    int64_t tokens;
} rsp_parcel;

typedef struct rsp_needs {
    rsp_block_list blocks; /* the team's, from rsp_blocks_of */
    rsp_parcel *reads;     /* by owner, this rank included */
    rsp_parcel *gives;     /* by the readers' team */
    rsp_piece_list pieces;
} rsp_needs;

/* `needs` starts zeroed, and is to be freed after a failure too. */
rsp_status rsp_needs_find(const rsp_mask *mask, const rsp_layout *layout, const rsp_teams *teams, int rank,
                          rsp_needs *needs);
void rsp_needs_free(rsp_needs *needs);

/* Appends part `part` of a parcel cut into `parts` of equal tokens. */
rsp_status rsp_parcel_part(const rsp_needs *needs, rsp_parcel parcel, int64_t parts, int64_t part,
                           rsp_piece_list *pieces);

/* Appends the team's blocks over these pieces, ready for a kernel. Reorders the pieces. */
rsp_status rsp_blocks_over(const rsp_needs *needs, rsp_piece_list *pieces, rsp_block_list *blocks);

#endif
