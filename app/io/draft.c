#include "io/draft.h"

#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

enum { MOST_DRAFTS = 2 };

static char paths[MOST_DRAFTS][PATH_MAX];
static atomic_int count;

void drafts_remove(void) {
    for (int i = 0; i < count; i++) unlink(paths[i]);
}

static void remove_and_end(int number) {
    drafts_remove();
    signal(number, SIG_DFL);
    raise(number);
}

/* A signal that is ignored, as under nohup, or that has a handler, does not end the process. */
static void remove_on_signals(const char *path) {
    static const int SIGNALS[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, SIGALRM};
    if (count == MOST_DRAFTS) return;
    snprintf(paths[count], PATH_MAX, "%s", path);
    count++;
    for (int64_t i = 0; i < RSP_COUNT(SIGNALS); i++) {
        struct sigaction old;
        if (sigaction(SIGNALS[i], NULL, &old) == 0 && old.sa_handler == SIG_DFL)
            signal(SIGNALS[i], remove_and_end);
    }
}

rsp_status draft_start(const char *final, draft_file *draft) {
    *draft = (draft_file){.final = final};
    RSP_TRY(folder_make_parent(final));
    RSP_TRY(path_private(draft->path, final));
    remove_on_signals(draft->path);
    return file_create(draft->path, &draft->stream);
}

rsp_status draft_finish(draft_file *draft, rsp_status status) {
    RSP_TRY(file_finish(draft->stream, draft->path, status));
    return file_publish(draft->final, draft->path);
}
