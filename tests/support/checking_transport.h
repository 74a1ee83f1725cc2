/* A transport that is as unkind as the contract allows. A receive's buffer is NaN until its wait. A send is
 * read at the last moment, ends only once its receive has started, and leaves NaN behind in working memory.
 */
#ifndef TESTS_CHECKING_TRANSPORT_H
#define TESTS_CHECKING_TRANSPORT_H

#include <ringspan/ringspan.h>

typedef struct checked_world checked_world;

/* One rank's end. */
typedef struct checker {
    checked_world *world;
    int rank;
    int64_t bytes_sent;
    char *workspace; /* sends from here are overwritten once they end */
    int64_t workspace_bytes;
    int64_t fail_in; /* if positive, the send that fails */
} checker;

checked_world *checked_world_create(void);
void checked_world_destroy(checked_world *world);

/* The context of a group over it is a checker. */
extern const rsp_transport checking_transport;

#endif
