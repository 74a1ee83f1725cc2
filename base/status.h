/* How a failure travels: the function that finds it sets the error text, and its callers pass the status up.
 */
#ifndef RSP_BASE_STATUS_H
#define RSP_BASE_STATUS_H

#include <inttypes.h>
#include <ringspan/base.h>

/* return RSP_FAIL(RSP_INVALID, "document %d has a negative length", i); */
#define RSP_FAIL(status, ...) (rsp_set_error(__VA_ARGS__), (status))

/* Returns from the function if the call fails. */
#define RSP_TRY(call)                        \
    do {                                     \
        rsp_status tried_ = (call);          \
        if (tried_ != RSP_OK) return tried_; \
    } while (0)

/* The same for a function that owns something: it has a variable `status` and a label `done`. */
#define RSP_TRY_OR_DONE(call)            \
    do {                                 \
        status = (call);                 \
        if (status != RSP_OK) goto done; \
    } while (0)

#endif
