/* Runs a test in an empty folder of its own. */
#ifndef TESTS_FOLDER_H
#define TESTS_FOLDER_H

#include <unistd.h>

#include "os/file.h"
#include "support/unit.h"

static inline int enter_new_folder(void **state) {
    static char folder[PATH_MAX];
    const char *temporary = getenv("TMPDIR");
    *state = folder;
    return path_format(folder, "%s/ringspan-XXXXXX", temporary ? temporary : "/tmp") || !mkdtemp(folder) ||
           chdir(folder);
}

static inline int remove_folder(void **state) {
    path_remove(*state);
    return chdir("/");
}

#define IN_NEW_FOLDER(test) cmocka_unit_test_setup_teardown(test, enter_new_folder, remove_folder)

#endif
