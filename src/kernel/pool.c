/* Jobs follow each other within microseconds, so an idle thread yields for a while before it sleeps.
 * It yields and does not spin, because there may be more threads than cores. */
#include "kernel/pool.h"

#include <pthread.h>
#include <ringspan/limits.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>

#include "base/memory.h"

enum { YIELDS_BEFORE_SLEEP = 2000 };

typedef struct worker {
    rsp_pool *pool;
    pthread_t handle;
    int thread;
} worker;

struct rsp_pool {
    int threads;
    worker *workers; /* from index 1 */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    _Atomic int64_t jobs_posted, shares_done; /* each worker does one share of each job */

    rsp_task *task; /* NULL tells the workers to end */
    void *context;
    int64_t count;
    _Atomic int64_t next;
};

static void advance(rsp_pool *pool, _Atomic int64_t *counter) {
    pthread_mutex_lock(&pool->lock);
    ++*counter;
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
}

static void await(rsp_pool *pool, _Atomic int64_t *counter, int64_t value) {
    for (int i = 0; i < YIELDS_BEFORE_SLEEP; i++) {
        if (*counter >= value) return;
        sched_yield();
    }
    pthread_mutex_lock(&pool->lock);
    while (*counter < value) pthread_cond_wait(&pool->changed, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
}

static void take_tasks(rsp_pool *pool, int thread) {
    for (int64_t task; (task = pool->next++) < pool->count;) pool->task(pool->context, task, thread);
}

static void *work(void *argument) {
    const worker *self = argument;
    rsp_pool *pool = self->pool;
    for (int64_t job = 1;; job++) {
        await(pool, &pool->jobs_posted, job);
        if (!pool->task) return NULL;
        take_tasks(pool, self->thread);
        advance(pool, &pool->shares_done);
    }
}

void rsp_pool_run(rsp_pool *pool, int64_t count, rsp_task *task, void *context) {
    if (pool->threads == 1 || count <= 1) {
        for (int64_t i = 0; i < count; i++) task(context, i, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->count = count;
    pool->next = 0;
    advance(pool, &pool->jobs_posted);
    take_tasks(pool, 0);
    await(pool, &pool->shares_done, pool->jobs_posted * (pool->threads - 1));
}

rsp_status rsp_pool_create(int threads, rsp_pool **pool) {
    *pool = NULL;
    if (threads < 1 || threads > RSP_MAX_THREADS)
        return RSP_FAIL(RSP_INVALID, "a rank takes 1 to %d threads, not %d", RSP_MAX_THREADS, threads);
    rsp_pool *made;
    RSP_TRY(RSP_NEW(made, 1));
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->changed, NULL);
    made->threads = 1;
    rsp_status status = RSP_NEW(made->workers, threads);
    while (status == RSP_OK && made->threads < threads) {
        worker *next = &made->workers[made->threads];
        *next = (worker){.pool = made, .thread = made->threads};
        int error = pthread_create(&next->handle, NULL, work, next);
        if (error)
            status = RSP_FAIL(RSP_SYSTEM, "could not start %d threads: %s", threads, strerror(error));
        else
            made->threads++;
    }
    if (status == RSP_OK)
        *pool = made;
    else
        rsp_pool_destroy(made);
    return status;
}

void rsp_pool_destroy(rsp_pool *pool) {
    if (!pool) return;
    pool->task = NULL;
    advance(pool, &pool->jobs_posted);
    for (int thread = 1; thread < pool->threads; thread++) pthread_join(pool->workers[thread].handle, NULL);
    pthread_cond_destroy(&pool->changed);
    pthread_mutex_destroy(&pool->lock);
    free(pool->workers);
    free(pool);
}

int rsp_pool_threads(const rsp_pool *pool) { return pool->threads; }
