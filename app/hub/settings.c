/* Reads the environment variables of huggingface_hub, so that one setup serves both programs. */
#include <ctype.h>
#include <pwd.h>
#include <strings.h>
#include <unistd.h>

#include "base/integer.h"
#include "formats/text.h"
#include "hub/client.h"

enum { DEFAULT_SECONDS = 10, MAX_SECONDS = 32767 /* libcurl takes no more */ };

/* A path is `below` the first of these variables that is set. The last row stands for the home folder. */
typedef struct place {
    const char *variable, *below;
} place;

static const place CACHE_PLACES[] = {
    {"HF_HUB_CACHE", ""},
    {"HUGGINGFACE_HUB_CACHE", ""},
    {"HF_HOME", "/hub"},
    {"XDG_CACHE_HOME", "/huggingface/hub"},
    {NULL, "/.cache/huggingface/hub"},
};

static const place TOKEN_PLACES[] = {
    {"HF_TOKEN_PATH", ""},
    {"HF_HOME", "/token"},
    {"XDG_CACHE_HOME", "/huggingface/token"},
    {NULL, "/.cache/huggingface/token"},
};

/* An empty variable counts as unset. */
static const char *variable(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value && value[0] ? value : otherwise;
}

static bool is_on(const char *name) {
    static const char *const YES[] = {"1", "on", "yes", "true"};
    for (int64_t i = 0; i < RSP_COUNT(YES); i++)
        if (strcasecmp(variable(name, ""), YES[i]) == 0) return true;
    return false;
}

static long seconds(const char *name) {
    long value = strtol(variable(name, ""), NULL, 10);
    return value > 0 ? rsp_min(value, MAX_SECONDS) : DEFAULT_SECONDS;
}

static rsp_status find_place(char path[PATH_MAX], const place *places) {
    while (places->variable && !variable(places->variable, NULL)) places++;
    const char *start = places->variable ? variable(places->variable, "") : "~";
    if (start[0] != '~' || (start[1] && start[1] != '/'))
        return path_format(path, "%s%s", start, places->below);
    const struct passwd *user = getpwuid(getuid());
    const char *home = variable("HOME", user ? user->pw_dir : NULL);
    if (!home) return RSP_FAIL(RSP_INVALID, "there is no home folder for the hub's cache; set HF_HOME");
    return path_format(path, "%s%s%s", home, start + 1, places->below);
}

static rsp_status set_token(hub_settings *settings, const char *text, const char *source) {
    static const char SPACE[] = " \t\r\n";
    size_t length = 0;
    text += strspn(text, SPACE);
    while (isgraph((uint8_t)text[length])) length++;
    if (length >= sizeof settings->token || text[length + strspn(text + length, SPACE)])
        return RSP_FAIL(RSP_INVALID, "%s does not hold a hub token, which is one word; correct or remove it",
                        source);
    memcpy(settings->token, text, length);
    return RSP_OK;
}

static rsp_status read_token(hub_settings *settings) {
    const char *given = variable("HF_TOKEN", variable("HUGGING_FACE_HUB_TOKEN", NULL));
    if (given) return set_token(settings, given, "HF_TOKEN");
    char path[PATH_MAX];
    RSP_TRY(find_place(path, TOKEN_PLACES));
    if (access(path, R_OK) != 0) return RSP_OK; /* a shared HF_HOME may hold another user's */
    byte_list text = {0};
    rsp_status status = text_read_file(path, &text);
    if (status == RSP_OK) status = set_token(settings, text.items, path);
    free(text.items);
    return status;
}

rsp_status hub_settings_read(hub_settings *settings) {
    *settings = (hub_settings){
        .offline = is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
        .quiet = is_on("HF_HUB_DISABLE_PROGRESS_BARS"),
        .reply_seconds = seconds("HF_HUB_ETAG_TIMEOUT"),
        .download_seconds = seconds("HF_HUB_DOWNLOAD_TIMEOUT"),
        .ca_file =
            variable("SSL_CERT_FILE", variable("REQUESTS_CA_BUNDLE", variable("CURL_CA_BUNDLE", NULL))),
        .ca_folder = variable("SSL_CERT_DIR", NULL),
    };
    RSP_TRY(find_place(settings->cache, CACHE_PLACES));
    RSP_TRY(path_format(settings->endpoint, "%s",
                        PATH_IN(variable("HF_ENDPOINT", "https://huggingface.co"), "")));
    return settings->offline || is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") ? RSP_OK : read_token(settings);
}
