/* How a failure travels: the place that finds it words it, and its callers pass the status up. */
#ifndef RSP_BASE_STATUS_H
#define RSP_BASE_STATUS_H

#include <inttypes.h>
#include <ringspan/base.h>

/* Exported for libringspan_cuda, which is built from the same tree. It is no promise to anyone else. */
#define RSP_SHARED RSP_API

RSP_BEGIN_DECLARATIONS

enum { RSP_ERROR_BYTES = 1024 };

/* Sets the calling thread's error text. rsp_last_error() may be among the arguments, to add context. */
RSP_SHARED void rsp_set_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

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

RSP_END_DECLARATIONS
#endif
