/* Sends requests to the hub with libcurl. Redirects are followed here, for two reasons: a file's commit, etag
 * and size come with the hub's own reply and not with that of the storage behind it, and the token must go to
 * the hub alone. */
#include "hub/client.h"

#include <ctype.h>
#include <curl/curl.h>
#include <inttypes.h>
#include <time.h>
#include <unistd.h>

#include "base/integer.h"
#include "os/message.h"

enum { MAX_REDIRECTS = 10, PROGRESS_SECONDS = 5, ANNOUNCED_BYTES = 1000000, MOST_LISTING_BYTES = 1 << 24 };

enum { SLEEPS_A_SECOND = 10 };

/* All of these limits but the last are huggingface_hub's. */
enum { RETRIES = 5, LONGEST_BACKOFF_SECONDS = 8, RETRY_REPLY_SECONDS = 60, LONGEST_WAIT_SECONDS = 3600 };

enum {
    HTTP_OK = 200,
    HTTP_PARTIAL = 206,
    HTTP_UNAUTHORIZED = 401,
    HTTP_FORBIDDEN = 403,
    HTTP_NOT_FOUND = 404,
    HTTP_TOO_MANY_REQUESTS = 429,
};

struct hub_client {
    const hub_settings *settings;
    CURL *curl;
    struct curl_slist *authorization;
    char problem[CURL_ERROR_SIZE];
    char url[PATH_MAX];
    bool is_transient; /* the last failure may be temporary */
};

rsp_status hub_client_create(const hub_settings *settings, hub_client **client) {
    RSP_TRY(RSP_NEW(*client, 1));
    hub_client *made = *client;
    made->settings = settings;
    made->authorization =
        curl_slist_append(NULL, FORMAT(PATH_MAX + 32, "Authorization: Bearer %s", settings->token));
    made->curl = curl_easy_init();
    if (!made->curl || !made->authorization) return RSP_FAIL(RSP_SYSTEM, "libcurl did not start");
    curl_easy_setopt(made->curl, CURLOPT_ERRORBUFFER, made->problem);
    curl_easy_setopt(made->curl, CURLOPT_USERAGENT, "ringspan/" RSP_VERSION);
    curl_easy_setopt(made->curl, CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(made->curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(made->curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    if (settings->ca_file) curl_easy_setopt(made->curl, CURLOPT_CAINFO, settings->ca_file);
    if (settings->ca_folder) curl_easy_setopt(made->curl, CURLOPT_CAPATH, settings->ca_folder);
    return RSP_OK;
}

void hub_client_free(hub_client *client) {
    if (!client) return;
    curl_easy_cleanup(client->curl);
    curl_slist_free_all(client->authorization);
    free(client);
}

/* Requests */

static void start_request(hub_client *client, bool body) {
    long seconds = body ? client->settings->download_seconds : client->settings->reply_seconds;
    curl_easy_setopt(client->curl, CURLOPT_CONNECTTIMEOUT, seconds);
    if (client->is_transient && !body) seconds = rsp_max(seconds, RETRY_REPLY_SECONDS);
    curl_easy_setopt(client->curl, CURLOPT_NOBODY, (long)!body);
    curl_easy_setopt(client->curl, CURLOPT_LOW_SPEED_TIME, seconds);
    curl_easy_setopt(client->curl, CURLOPT_TIMEOUT, body ? 0 : seconds);
    curl_easy_setopt(client->curl, CURLOPT_RANGE, NULL);
    client->is_transient = false;
}

/* Every attempt starts at the hub, since the address that it redirects to expires. */
static rsp_status set_url(hub_client *client, const remote_file *file, bool body) {
    start_request(client, body);
    const char *slash = strrchr(file->name, '/'), *last_part = slash ? slash + 1 : file->name;
    char *escaped = curl_easy_escape(client->curl, last_part, 0);
    if (!escaped) return RSP_FAIL(RSP_NO_MEMORY, "out of memory for a request");
    rsp_status status =
        path_format(client->url, "%s%s/resolve/%s/%.*s%s", client->settings->endpoint, file->model,
                    file->revision, (int)(last_part - file->name), file->name, escaped);
    curl_free(escaped);
    return status;
}

static bool is_at_endpoint(const hub_client *client) {
    return string_starts_with(client->url, client->settings->endpoint);
}

static long reply_code(const hub_client *client) {
    long code = 0;
    curl_easy_getinfo(client->curl, CURLINFO_RESPONSE_CODE, &code);
    return code;
}

static const char *reply_header(const hub_client *client, const char *name) {
    struct curl_header *header;
    return curl_easy_header(client->curl, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK ? header->value
                                                                                           : NULL;
}

static bool is_network_failure(CURLcode result) {
    static const CURLcode RESULTS[] = {
        CURLE_COULDNT_RESOLVE_PROXY,
        CURLE_COULDNT_RESOLVE_HOST,
        CURLE_COULDNT_CONNECT,
        CURLE_SSL_CONNECT_ERROR,
        CURLE_OPERATION_TIMEDOUT,
        CURLE_SEND_ERROR,
        CURLE_RECV_ERROR,
        CURLE_GOT_NOTHING,
        CURLE_PARTIAL_FILE,
        CURLE_WEIRD_SERVER_REPLY,
        CURLE_HTTP2,
        CURLE_HTTP2_STREAM,
    };
    for (int64_t i = 0; i < RSP_COUNT(RESULTS); i++)
        if (result == RESULTS[i]) return true;
    return false;
}

static bool says_busy(long code) {
    return code == 408 || code == HTTP_TOO_MANY_REQUESTS || code == 500 || (code >= 502 && code <= 504);
}

/* Sends one request. If the reply is a redirect, the client's URL becomes its target. A URL may be signed, so
 * no message quotes one. */
static rsp_status request(hub_client *client, int hop, bool *redirected) {
    bool authorized = client->settings->token[0] && is_at_endpoint(client);
    curl_easy_setopt(client->curl, CURLOPT_URL, client->url);
    curl_easy_setopt(client->curl, CURLOPT_HTTPHEADER, authorized ? client->authorization : NULL);
    CURLcode result = curl_easy_perform(client->curl);
    client->is_transient = is_network_failure(result);
    if (result != CURLE_OK)
        return RSP_FAIL(RSP_SYSTEM, "%s", client->problem[0] ? client->problem : curl_easy_strerror(result));
    char *next = NULL;
    curl_easy_getinfo(client->curl, CURLINFO_REDIRECT_URL, &next);
    *redirected = next;
    if (next && (hop == MAX_REDIRECTS || snprintf(client->url, PATH_MAX, "%s", next) >= PATH_MAX))
        return RSP_FAIL(RSP_SYSTEM, "the hub's redirects do not end");
    return RSP_OK;
}

static rsp_status explain_refusal(hub_client *client) {
    long code = reply_code(client);
    client->is_transient = says_busy(code);
    if (code != HTTP_UNAUTHORIZED && code != HTTP_FORBIDDEN)
        return RSP_FAIL(RSP_SYSTEM, "the hub answers HTTP %ld", code);
    return RSP_FAIL(
        RSP_INVALID,
        "the hub answers HTTP %ld; check the name, and for a private or gated model set HF_TOKEN to a "
        "token that has access",
        code);
}

/* Retrying */

/* The wait that the last reply asks for, as in `RateLimit: "api";r=0;t=55` or `Retry-After: 55`, or -1. */
static int64_t seconds_asked(const hub_client *client) {
    const char *limit = reply_header(client, "RateLimit");
    const char *left = limit ? strstr(limit, "r=") : NULL, *reset = left ? strstr(left, "t=") : NULL;
    if (reply_code(client) == HTTP_TOO_MANY_REQUESTS && reset && strtoll(left + 2, NULL, 10) == 0)
        return rsp_clamp(strtoll(reset + 2, NULL, 10), 0, INT32_MAX) + 1;
    curl_off_t seconds = 0;
    curl_easy_getinfo(client->curl, CURLINFO_RETRY_AFTER, &seconds);
    return reply_header(client, "Retry-After") ? rsp_max(seconds, 0) : -1;
}

/* Waits after a failure that has been retried this many times. Returns whether to try once more. */
static bool wait_to_retry(const hub_client *client, const remote_file *file, int retries) {
    if (!client->is_transient || retries == RETRIES) return false;
    int64_t seconds = seconds_asked(client);
    if (seconds < 0) seconds = rsp_min(1 << retries, LONGEST_BACKOFF_SECONDS);
    if (seconds > LONGEST_WAIT_SECONDS) {
        rsp_set_error("%s, and asks to try again in %" PRId64 " s", rsp_last_error(), seconds);
        return false;
    }
    if (seconds > 0)
        message_print("%s/%s: %s; retry %d of %d in %" PRId64 " s", file->model, file->name, rsp_last_error(),
                      retries + 1, RETRIES, seconds);
    /* Sleeps in short intervals, since the watchdog takes a rank that never wakes for a blocked one. */
    for (int64_t i = 0; i < seconds * SLEEPS_A_SECOND; i++) usleep(1000000 / SLEEPS_A_SECOND);
    return true;
}

/* Describing */

/* Takes a header's value, without an etag's W/ and quotes, unless `name` has one already. */
static rsp_status take_name_header(const hub_client *client, const char *header, char name[HUB_NAME_BYTES]) {
    const char *value = reply_header(client, header);
    if (!value || name[0]) return RSP_OK;
    const char *start = strncmp(value, "W/", 2) == 0 ? value + 2 : value;
    start += start[0] == '"';
    int length = snprintf(name, HUB_NAME_BYTES, "%.*s", (int)strcspn(start, "\""), start);
    if (length < HUB_NAME_BYTES && path_is_plain_name(name)) return RSP_OK;
    return RSP_FAIL(RSP_SYSTEM, "the hub's %s, %.80s, cannot name a file", header, value);
}

static void take_size_header(const hub_client *client, const char *header, int64_t *size) {
    const char *value = reply_header(client, header);
    if (value && *size < 0 && isdigit((uint8_t)value[0])) *size = strtoll(value, NULL, 10);
}

static rsp_status describe(hub_client *client, remote_file *file) {
    *file = (remote_file){file->model, file->revision, file->name, .size = -1};
    RSP_TRY(set_url(client, file, false));
    bool redirected = true;
    for (int hop = 0; redirected && (is_at_endpoint(client) || !file->etag[0]); hop++) {
        RSP_TRY(request(client, hop, &redirected));
        RSP_TRY(take_name_header(client, "X-Repo-Commit", file->commit));
        RSP_TRY(take_name_header(client, "X-Linked-Etag", file->etag));
        take_size_header(client, "X-Linked-Size", &file->size);
    }
    if (reply_code(client) == HTTP_NOT_FOUND) return RSP_OK;
    if (!redirected) { /* a redirect's own etag and length describe its body */
        if (reply_code(client) != HTTP_OK) return explain_refusal(client);
        RSP_TRY(take_name_header(client, "ETag", file->etag));
        take_size_header(client, "Content-Length", &file->size);
    }
    file->exists = true;
    if (file->commit[0] && file->etag[0]) return RSP_OK;
    return RSP_FAIL(RSP_SYSTEM,
                    "the reply lacks X-Repo-Commit or ETag, so it is not a hub's; check HF_ENDPOINT");
}

rsp_status hub_describe(hub_client *client, remote_file *file, bool retries) {
    for (int retried = 0;; retried++) {
        rsp_status status = describe(client, file);
        if (status == RSP_OK || !retries || !wait_to_retry(client, file, retried)) return status;
    }
}

/* Listing */

static size_t collect(const char *bytes, size_t one, size_t count, void *context) {
    byte_list *text = context;
    return text->count < MOST_LISTING_BYTES && bytes_append(text, bytes, (int64_t)(one * count)) == RSP_OK
               ? count
               : 0;
}

/* The reply is an array, and is read as an object's one member. */
static rsp_status list(hub_client *client, const remote_file *folder, byte_list *text, json **root) {
    static const char OPENING[] = "{\"" HUB_ENTRIES "\":";
    start_request(client, true);
    RSP_TRY(path_format(client->url, "%sapi/models/%s/tree/%s/%s", client->settings->endpoint, folder->model,
                        folder->revision, folder->name));
    curl_easy_setopt(client->curl, CURLOPT_WRITEFUNCTION, collect);
    curl_easy_setopt(client->curl, CURLOPT_WRITEDATA, text);
    bool redirected = true;
    for (int hop = 0; redirected; hop++) {
        text->count = 0;
        RSP_TRY(bytes_append(text, OPENING, sizeof OPENING - 1));
        RSP_TRY(request(client, hop, &redirected));
    }
    if (says_busy(reply_code(client))) return explain_refusal(client);
    const char *error = reply_header(client, "X-Error-Code");
    if (error && strcmp(error, "EntryNotFound") == 0) *root = json_new(JSON_OBJECT);
    if (reply_code(client) != HTTP_OK) return RSP_OK;
    RSP_TRY(bytes_append(text, "}", 1));
    return json_parse("the hub's reply", span_of(text), root) == RSP_OK ? RSP_OK : RSP_SYSTEM;
}

rsp_status hub_list(hub_client *client, const remote_file *folder, json **root) {
    byte_list text = {0};
    rsp_status status;
    *root = NULL;
    for (int retried = 0; (status = list(client, folder, &text, root)) != RSP_OK; retried++)
        if (!wait_to_retry(client, folder, retried)) break;
    free(text.items);
    return status;
}

/* Downloading */

typedef struct download {
    hub_client *client;
    const remote_file *file;
    FILE *stream;
    int64_t written;
    int64_t arriving;   /* the file offset of the reply's next byte; -1 before its first */
    int64_t stated_end; /* where the reply says that it ends; -1 if it does not say */
    time_t reported;
} download;

static void report(download *job) {
    const remote_file *file = job->file;
    job->reported = time(NULL);
    if (job->client->settings->quiet || file->size < ANNOUNCED_BYTES) return;
    message_print("downloading %s/%s: %.0f of %.0f MB", file->model, file->name, (double)job->written / 1e6,
                  (double)file->size / 1e6);
}

static bool is_of_other_size(const download *job) {
    return job->file->size >= 0 && job->stated_end >= 0 && job->stated_end != job->file->size;
}

static size_t receive(const char *bytes, size_t one, size_t count, void *context) {
    download *job = context;
    long code = reply_code(job->client);
    if (code != HTTP_OK && code != HTTP_PARTIAL) return count;
    /* A server may ignore the range, and send again what we have. */
    if (job->arriving < 0) {
        job->arriving = code == HTTP_PARTIAL ? job->written : 0;
        take_size_header(job->client, "Content-Length", &job->stated_end);
        if (job->stated_end >= 0) job->stated_end = job->arriving + rsp_min(job->stated_end, INT64_MAX / 2);
    }
    if (is_of_other_size(job)) return 0; /* such as a proxy's error page */
    int64_t known = job->written - job->arriving;
    job->arriving += (int64_t)count;
    if (known < (int64_t)count)
        job->written += (int64_t)fwrite(bytes + known, one, count - (size_t)known, job->stream);
    if (time(NULL) - job->reported >= PROGRESS_SECONDS) report(job);
    bool too_long = job->file->size >= 0 && job->written > job->file->size;
    return too_long || ferror(job->stream) ? 0 : count;
}

static rsp_status attempt(download *job) {
    hub_client *client = job->client;
    job->arriving = job->stated_end = -1;
    RSP_TRY(set_url(client, job->file, true));
    if (job->written > 0)
        curl_easy_setopt(client->curl, CURLOPT_RANGE, FORMAT(32, "%" PRId64 "-", job->written));
    curl_easy_setopt(client->curl, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(client->curl, CURLOPT_WRITEDATA, job);
    int hop = 0;
    for (bool redirected = true; redirected; hop++) RSP_TRY(request(client, hop, &redirected));
    long code = reply_code(client);
    if (code == HTTP_OK || code == HTTP_PARTIAL) return RSP_OK;
    if (hop == 1) return explain_refusal(client);
    client->is_transient = true; /* hosts differ in how they refuse an address that has expired */
    return RSP_FAIL(RSP_SYSTEM, "the address that the hub gave answers HTTP %ld", code);
}

rsp_status hub_download(hub_client *client, const remote_file *file, FILE *stream) {
    download job = {.client = client, .file = file, .stream = stream, .written = ftello(stream)};
    report(&job);
    for (int retried = 0;;) {
        int64_t before = job.written;
        rsp_status status = attempt(&job);
        if (ferror(stream)) return FILE_FAIL("write into", client->settings->cache);
        /* A body without a stated length ends with its connection, and may be cut without an error. */
        if (status == RSP_OK && job.stated_end < 0 && job.written < file->size)
            status = RSP_FAIL(RSP_SYSTEM, "the transfer was cut"), client->is_transient = true;
        if (job.written > file->size || status == RSP_OK) job.stated_end = job.written;
        if (is_of_other_size(&job))
            return RSP_FAIL(RSP_SYSTEM, "the hub announced %" PRId64 " bytes and sent %s; try again",
                            file->size, job.stated_end > file->size ? "more" : "fewer");
        if (status == RSP_OK) return RSP_OK;
        if (job.written > before)
            retried = 0;
        else if (!wait_to_retry(client, file, retried++))
            return status;
    }
}
