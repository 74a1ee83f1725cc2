/* What Linux says of memory, in bytes. Where it says nothing, there is taken to be plenty. */
#ifndef APP_IO_SYSTEM_MEMORY_H
#define APP_IO_SYSTEM_MEMORY_H

#include <stdint.h>

int64_t system_resident_bytes(void);
int64_t system_peak_bytes(void);

/* What the machine has free, or the process's control group if that is less. */
int64_t system_free_bytes(void);

/* What the process's own limits leave it, once it has started so many more threads. */
int64_t process_free_bytes(int64_t more_threads);

/* How many cores the process may run on. */
int system_available_cores(void);

#endif
