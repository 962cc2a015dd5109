/* A crew's jobs, and the rule that lets one be cancelled. All here is entered and left with the crew's lock. */
#include <pthread.h>
#include <sys/eventfd.h>

#define SLICE (1 << 20) /* what a thread copies before it turns to the next job */
#define MAX_THREADS 256

enum { COPY, SEND, RECEIVE };

typedef struct Job {
    struct Job *next, *previous;
    int64_t begin, end, cursor;
    char *src, *dst; /* dense sides, or NULL */
    int streaming, busy, cancelled, queued, error;
    int64_t table[];
} Job;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t work, idle;
    pthread_t threads[MAX_THREADS];
    int kind, socket, bell, started, limit, stopping;
    int refusal;                 /* the errno with which the kernel last refused to send pages in place */
    int error;                   /* of the job that ended the stream */
    Job *queue;                  /* a ring */
    Job *finished, **last;       /* a list, oldest first */
    char *bounce;
} Crew;

static void enqueue(Crew *crew, Job *job) {
    Job *head = crew->queue ? crew->queue : (crew->queue = job->previous = job);
    job->next = head, job->previous = head->previous;
    job->previous->next = job, head->previous = job;
    job->queued = 1;
}

static void dequeue(Crew *crew, Job *job) {
    if (crew->queue == job) crew->queue = job->next == job ? NULL : job->next;
    job->previous->next = job->next, job->next->previous = job->previous;
    job->queued = 0;
}

static void finish(Crew *crew, Job *job) {
    if (!crew->finished) eventfd_write(crew->bell, 1);
    job->next = NULL, *crew->last = job, crew->last = &job->next;
}

/* A job may touch the caller's memory only between these two, and must not wait there: a cancel waits for it. */
static void enter(Crew *crew, Job *job) {
    job->busy++;
    pthread_mutex_unlock(&crew->lock);
}

static void leave(Crew *crew, Job *job) {
    pthread_mutex_lock(&crew->lock);
    if (!--job->busy && job->cancelled) pthread_cond_broadcast(&crew->idle);
}

static void touch(Crew *crew, Job *job, int64_t at, int64_t size, char *src, char *dst) {
    enter(crew, job);
    if (!src && job->src) src = job->src + (at - job->begin);
    if (!dst && job->dst) dst = job->dst + (at - job->begin);
    copy_range(job->table, at, at + size, src, dst, job->streaming);
    leave(crew, job);
}
