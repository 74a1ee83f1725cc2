/* Decides which files of a folder are data. As for Hugging Face's datasets, a dataset card is not, and the
 * names of files or subfolders may divide them into splits. The Python package follows the same rules. */
#include <fnmatch.h>
#include <strings.h>
#include <sys/stat.h>

#include "data/reader.h"
#include "formats/text.h"
#include "os/file.h"
#include "os/message.h"

enum { NO_SPLIT = SPLIT_ALL, SPLITS = NO_SPLIT };

#define NAME_FILES "name the files that are meant, or give --split all"

static const char *const SPLIT_WORDS[SPLITS][5] = {
    [SPLIT_TRAIN] = {"train", "training"},
    [SPLIT_VALIDATION] = {"validation", "valid", "dev", "val"},
    [SPLIT_TEST] = {"test", "testing", "eval", "evaluation"},
};

/* These files describe a dataset, and are not a part of it. */
static const char *const NOT_DATA[] = {
    "readme",
    "readme[._-]*",
    "licen[cs]e",
    "licen[cs]e.*",
    "licen[cs]e-*",
    "citation.*",
    "config.json",
    "dummy_data.zip",
    "dataset_info*.json",
    "dataset_dict.json",
    "dataset_card.*",
    "thumbs.db",
    "desktop.ini",
    NULL,
};

static const char *const RECORDS[] = {"*.json",   "*.json.*z*",   "*.jsonl", "*.jsonl.*z*",
                                      "*.ndjson", "*.ndjson.*z*", "*.idx",   NULL};

/* These are scripts that made a dataset, or their leftovers. They name no split, and are not data if the
 * folder has records. */
static const char *const TOOLS[] = {
    "*.py", "*.sh",  "*.ipynb", "*.yaml",     "*.yml",    "*.toml",           "*.log", "*.bak",
    "*~",   "*.png", "*.jpg",   "changelog*", "makefile", "requirements.txt", NULL};

static bool matches_any(const char *const *patterns, const char *path) {
    const char *name = strrchr(path, '/') + 1;
    while (*patterns && fnmatch(*patterns, name, FNM_CASEFOLD) != 0) patterns++;
    return *patterns;
}

/* Walking */

typedef struct walk {
    const read_options *how;
    string_list *files;
} walk;

static bool is_data(const read_options *how, const char *path, const struct stat *about) {
    struct stat out;
    if (!S_ISDIR(about->st_mode)) return how->conventions == 1 || !matches_any(NOT_DATA, path);
    if (how->out && stat(how->out, &out) == 0 && out.st_dev == about->st_dev && out.st_ino == about->st_ino)
        return false;
    return how->conventions == 1 || strncmp(strrchr(path, '/'), "/__", 3) != 0;
}

static rsp_status add_entry(void *context, const char *path, const char *name) {
    (void)name;
    const walk *w = context;
    struct stat about;
    if (stat(path, &about) != 0) return FILE_FAIL("open", path);
    if (!is_data(w->how, path, &about)) return RSP_OK;
    if (S_ISDIR(about.st_mode)) return folder_visit(path, add_entry, context);
    if (!S_ISREG(about.st_mode))
        return RSP_FAIL(RSP_INVALID, "%s is a pipe, socket or device; move it out of the data folder", path);
    return string_list_add(w->files, path);
}

static void drop_tools_beside_records(string_list *files) {
    bool has_records = false;
    int64_t kept = 0;
    for (int64_t i = 0; i < files->count; i++) has_records |= matches_any(RECORDS, files->items[i]);
    for (int64_t i = 0; i < files->count; i++) {
        if (has_records && matches_any(TOOLS, files->items[i]))
            free(files->items[i]);
        else
            files->items[kept++] = files->items[i];
    }
    files->count = kept;
}

/* Splits */

static int split_of_word(const char *word, size_t length) {
    for (int split = 0; split < SPLITS; split++)
        for (const char *const *known = SPLIT_WORDS[split]; *known; known++)
            if (strlen(*known) == length && strncasecmp(word, *known, length) == 0) return split;
    return NO_SPLIT;
}

/* Finds a file's split from the words of its path. A held-out split takes precedence over "train", as in
 * training_set/test.jsonl. */
static int split_of(const char *relative) {
    int found = NO_SPLIT;
    if (matches_any(TOOLS, relative)) return NO_SPLIT;
    for (const char *word = relative; *word;) {
        size_t length = strcspn(word, "/-._ 0123456789");
        int split = split_of_word(word, length);
        if (split != NO_SPLIT && split != SPLIT_TRAIN) return split;
        if (split == SPLIT_TRAIN) found = split;
        word += length + (word[length] != '\0');
    }
    return found;
}

/* Whether two files have the same extension, or both hold records. */
static bool have_one_format(const char *a, const char *b) {
    const char *names[] = {strrchr(a, '/'), strrchr(b, '/')}, *ending = strrchr(names[0], '.');
    if (!ending) return !strchr(names[1], '.');
    return strcasestr(names[1], ending) || (matches_any(RECORDS, a) && matches_any(RECORDS, b));
}

/* A dataset card may assign any files to a split, in YAML that is not read here. */
static rsp_status check_dataset_card(const char *folder) {
    byte_list card = {0};
    bool holds_out = false;
    const char *path = PATH_IN(folder, "README.md");
    rsp_status status = path_exists(path) ? text_read_file(path, &card) : RSP_OK;
    if (status == RSP_OK && card.items)
        for (const char *at = card.items; !holds_out && (at = strstr(at, " split:")); at++) {
            const char *word = at + strlen(" split:") + strspn(at + strlen(" split:"), " \"'");
            bool is_key = at > card.items && strchr("- ", at[-1]);
            int split = is_key ? split_of_word(word, strcspn(word, "\n_\"' ")) : NO_SPLIT;
            holds_out = split == SPLIT_VALIDATION || split == SPLIT_TEST;
        }
    free(card.items);
    return holds_out
               ? RSP_FAIL(RSP_INVALID, "%s has splits that the files' names do not show; " NAME_FILES, path)
               : only_lack_of_memory(status);
}

static rsp_status choose_split(const char *folder, const read_options *how, const char *const *examples,
                               int *chosen) {
    int count = 0, last = 0;
    for (int split = 0; split < SPLITS; split++)
        if (examples[split]) count++, last = split;
    *chosen = how->split != SPLIT_HELD_OUT ? (int)how->split
              : examples[SPLIT_VALIDATION] ? SPLIT_VALIDATION
                                           : SPLIT_TEST;
    if (count == 1 && how->takes_lone_split) *chosen = last;
    if (examples[*chosen]) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%s has no %s split, and by its name %s is of the %s split; " NAME_FILES,
                    folder, SPLIT_WORDS[*chosen][0], examples[last], SPLIT_WORDS[last][0]);
}

static const char *inside(const char *folder, const char *path) {
    size_t length = strlen(folder);
    while (length > 0 && folder[length - 1] == '/') length--;
    return path + length;
}

/* A file that belongs to no split is skipped if it has another format than the splits, as the datasets
 * library does. */
static rsp_status keep_split(const char *folder, const read_options *how, string_list *files) {
    const char *examples[SPLITS + 1] = {0};
    int chosen;
    for (int64_t i = files->count - 1; i >= 0; i--)
        examples[split_of(inside(folder, files->items[i]))] = files->items[i];
    bool holds_out = examples[SPLIT_VALIDATION] || examples[SPLIT_TEST];
    if (!holds_out && files->count > 1) RSP_TRY(check_dataset_card(folder));
    if (!holds_out && !examples[SPLIT_TRAIN]) return RSP_OK;
    RSP_TRY(choose_split(folder, how, examples, &chosen));
    /* Without a held-out split, "train" may only be a word in some book's name. */
    if (!holds_out && !matches_any(RECORDS, examples[chosen])) return RSP_OK;
    int64_t kept = 0, all = files->count;
    for (int64_t i = 0; i < all; i++) {
        if (split_of(inside(folder, files->items[i])) != NO_SPLIT ||
            !have_one_format(examples[chosen], files->items[i]))
            continue;
        if (!holds_out) return RSP_OK;
        return RSP_FAIL(RSP_INVALID, "by their names %s is of the %s split, and %s of none; " NAME_FILES,
                        examples[chosen], SPLIT_WORDS[chosen][0], files->items[i]);
    }
    for (int64_t i = 0; i < all; i++) {
        if (split_of(inside(folder, files->items[i])) == chosen)
            files->items[kept++] = files->items[i];
        else
            free(files->items[i]);
    }
    files->count = kept;
    if (kept < all && !how->is_quiet)
        message_print("of %s, the %s split is read: %" PRId64 " of %" PRId64 " files", folder,
                      SPLIT_WORDS[chosen][0], kept, all);
    return RSP_OK;
}

rsp_status data_folder_list(const char *folder, const read_options *how, string_list *files) {
    RSP_TRY(folder_visit(folder, add_entry, &(walk){how, files}));
    if (how->conventions == 1 || how->split == SPLIT_ALL) return RSP_OK;
    drop_tools_beside_records(files);
    return keep_split(folder, how, files);
}
