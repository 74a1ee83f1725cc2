/* What every other header needs: result codes, the text of the last error, and number types. */
#ifndef RINGSPAN_BASE_H
#define RINGSPAN_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define RSP_VERSION "0.1.0"

#define RSP_API __attribute__((visibility("default")))

#ifdef __cplusplus
#define RSP_BEGIN_DECLARATIONS extern "C" {
#define RSP_END_DECLARATIONS }
#else
#define RSP_BEGIN_DECLARATIONS
#define RSP_END_DECLARATIONS
#endif

RSP_BEGIN_DECLARATIONS

typedef enum rsp_status {
    RSP_OK = 0,
    RSP_INVALID,     /* an argument or an input is wrong */
    RSP_UNSUPPORTED, /* it is well formed, but this build or processor cannot do it */
    RSP_MISMATCH,    /* ranks were given different inputs */
    RSP_NO_MEMORY,
    RSP_SYSTEM,    /* the operating system or a driver refused something */
    RSP_TRANSPORT, /* a transfer failed or the group was aborted; the group is unusable from here on */
} rsp_status;

typedef enum rsp_type { RSP_F32 = 0, RSP_BF16, RSP_F16 } rsp_type;

/* One line that names the cause of the calling thread's latest failure. */
RSP_API const char *rsp_last_error(void);

enum { RSP_ERROR_BYTES = 1024 }; /* the longest such line, with its terminator */

/* Sets that line, so that rsp_run_threads and rsp_group_agree can report a failure of the caller's own.
 * rsp_last_error() may be among the arguments, to add context. */
RSP_API void rsp_set_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

RSP_END_DECLARATIONS
#endif
