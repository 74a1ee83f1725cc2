/* Declares how much memory, in bytes, and how many cores the process has. Memory counts as plentiful where
 * Linux does not say. */
#ifndef APP_OS_RESOURCES_H
#define APP_OS_RESOURCES_H

#include <stdint.h>

int64_t system_resident_bytes(void);
int64_t system_peak_bytes(void);

/* What the machine has free, or the process's control group if that is less. */
int64_t system_free_bytes(void);

/* What the process's own limits leave it, once it has started this many more threads. */
int64_t process_free_bytes(int64_t more_threads);

/* How many cores the process may run on. */
int system_available_cores(void);

#endif
