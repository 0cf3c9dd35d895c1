// A work-stealing pool of threads, which spin within a pass and sleep between passes. Each does
// its own share of a job's tasks and then steals, so a thread that loses its core delays little.
#pragma once
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "vectors.h"

enum { MOST_THREADS = 128, SPINS = 2000 };

typedef void Task(const void *job, int task, int thread);

typedef struct {
    _Alignas(128) _Atomic uint64_t left;  // the end in the high half, and the next task in the low
    struct Pool *pool;
    pthread_t thread;
} Share;

typedef struct {
    char *memory;
    int64_t size;
} Arena;

typedef struct Pool {
    Share shares[MOST_THREADS];
    Arena temporaries, scratch;  // kept from pass to pass, which saves their page faults
    int threads;
    Task *task;
    const void *job;
    _Alignas(128) atomic_int unfinished;
    _Alignas(128) atomic_int jobs;
    atomic_int is_awake;
    int is_closing;
    pthread_mutex_t lock;
    pthread_cond_t woken;
} Pool;

INLINE void relax(int *spins) {
    if (++*spins > SPINS) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

INLINE int share_start(const Pool *pool, int tasks, int thread) {
    return (int64_t)tasks * thread / pool->threads;
}

// A job can't end while one of its tasks is held, so whoever holds one sees the right job.
static void take_tasks(Pool *pool, int thread) {
    int done = 0;
    for (int n = 0; n < pool->threads; n++) {
        _Atomic uint64_t *left = &pool->shares[(thread + n) % pool->threads].left;
        for (uint64_t seen = atomic_load(left); (uint32_t)seen < seen >> 32;) {
            // Steal from the end, since the owner is prefetching for its next task.
            if (!atomic_compare_exchange_weak(left, &seen, n ? seen - (1ull << 32) : seen + 1))
                continue;
            pool->task(pool->job, n ? (seen >> 32) - 1 : (uint32_t)seen, thread);
            done++, seen = atomic_load(left);
        }
    }
    if (done) atomic_fetch_sub(&pool->unfinished, done);
}

static void *serve(void *argument) {
    Pool *pool = ((Share *)argument)->pool;
    for (int known = 0, spins = 0;;) {
        int jobs = atomic_load(&pool->jobs);
        if (jobs != known) {
            known = jobs, spins = 0;
            take_tasks(pool, (Share *)argument - pool->shares);
        } else if (atomic_load(&pool->is_awake)) {
            relax(&spins);
        } else {
            pthread_mutex_lock(&pool->lock);
            while (!pool->is_awake && !pool->is_closing)
                pthread_cond_wait(&pool->woken, &pool->lock);
            int is_closing = pool->is_closing;
            pthread_mutex_unlock(&pool->lock);
            if (is_closing) return NULL;
        }
    }
}

// Runs tasks 0 to `tasks` - 1 in parallel, and waits for all of them.
static void run_all(Pool *pool, Task *task, const void *job, int tasks) {
    if (tasks == 1) return task(job, 0, 0);
    pool->task = task, pool->job = job;
    atomic_store(&pool->unfinished, tasks);
    for (int n = 0; n < pool->threads; n++) {
        uint64_t end = share_start(pool, tasks, n + 1);
        atomic_store(&pool->shares[n].left, end << 32 | share_start(pool, tasks, n));
    }
    atomic_fetch_add(&pool->jobs, 1);
    take_tasks(pool, 0);
    for (int spins = 0; atomic_load(&pool->unfinished);) relax(&spins);
}

static void announce(Pool *pool, int is_awake, int is_closing) {
    pthread_mutex_lock(&pool->lock);
    pool->is_awake = is_awake;
    pool->is_closing = is_closing;
    if (is_awake || is_closing) pthread_cond_broadcast(&pool->woken);
    pthread_mutex_unlock(&pool->lock);
}

// The caller of a pass is one of the `threads`. Fewer are started if the system allows no more.
Pool *open_pool(int threads) {
    Pool *pool = aligned_alloc(_Alignof(Pool), sizeof(Pool));
    if (!pool) return NULL;
    memset(pool, 0, sizeof(Pool));
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->woken, NULL);
    for (pool->threads = 1; pool->threads < least(threads, MOST_THREADS); pool->threads++) {
        Share *share = &pool->shares[pool->threads];
        share->pool = pool;
        if (pthread_create(&share->thread, NULL, serve, share)) break;
    }
    return pool;
}

void close_pool(Pool *pool) {
    announce(pool, 0, 1);
    for (int n = 1; n < pool->threads; n++) pthread_join(pool->shares[n].thread, NULL);
    free(pool->temporaries.memory), free(pool->scratch.memory), free(pool);
}
