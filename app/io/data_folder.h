/* Which files of a folder are data. As for Hugging Face's datasets, a dataset's card is none, and the names
 * of files or subfolders may divide them into splits. python/ringspan/_chats/folders.py has the same rules.
 */
#ifndef APP_IO_DATA_FOLDER_H
#define APP_IO_DATA_FOLDER_H

#include "io/corpus.h"

/* In the byte order of their names. `files` starts zeroed; free it, also after a failure. */
rsp_status data_folder_list(const char *folder, const reading *how, string_list *files);

#endif
