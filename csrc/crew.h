/* Threads that run plans without ever taking the GIL: between memories, or between memory and a socket. */
#include <sched.h>
#include <signal.h>
#include <stdlib.h>

#include "job.h"
#include "stream.h"

/* Jobs take turns by the slice, so a small one never waits for the whole of a large one. */
static void copy_slice(Crew *crew, Job *job) {
    int64_t at = job->cursor, size = MIN(SLICE, job->end - at);
    job->cursor += size;
    if (job->cursor == job->end) dequeue(crew, job);
    else crew->queue = job->next;
    touch(crew, job, at, size, NULL, NULL);
    if (!job->queued && !job->busy) finish(crew, job);
}

static void *work(void *argument) {
    Crew *crew = argument;
    pthread_setname_np(pthread_self(), "kvferry-copy");
    /* Batch threads do not preempt the thread that woke them, which may be the engine's. */
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &(struct sched_param){0});
    pthread_mutex_lock(&crew->lock);
    while (!crew->stopping) {
        if (!crew->queue) pthread_cond_wait(&crew->work, &crew->lock);
        else if (crew->kind == COPY) copy_slice(crew, crew->queue);
        else stream_slice(crew, crew->queue);
    }
    pthread_mutex_unlock(&crew->lock);
    return NULL;
}

static int hire(Crew *crew, int wanted) {
    sigset_t all, before;
    int error = 0;
    if (crew->started >= wanted) return 0;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (crew->started < wanted && !(error = pthread_create(&crew->threads[crew->started], NULL, work, crew))) crew->started++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return crew->started ? 0 : error;
}

static PyObject *open_crew(PyObject *self, PyObject *args) {
    int kind, threads, socket, bell;
    if (!PyArg_ParseTuple(args, "iiii", &kind, &threads, &socket, &bell)) return NULL;
    Crew *crew = calloc(1, sizeof(Crew));
    if (!crew || (kind != COPY && !(crew->bounce = aligned_alloc(4096, BOUNCE)))) return free(crew), PyErr_NoMemory();
    if (crew->bounce) memset(crew->bounce, 0, BOUNCE);
    pthread_mutex_init(&crew->lock, NULL);
    pthread_cond_init(&crew->work, NULL);
    pthread_cond_init(&crew->idle, NULL);
    crew->kind = kind, crew->limit = MIN(threads, MAX_THREADS), crew->socket = socket, crew->bell = bell;
    crew->last = &crew->finished;
    return PyLong_FromVoidPtr(crew);
}

/* Returns the job, or 0 if it has already ended well. */
static PyObject *submit(PyObject *self, PyObject *args) {
    long long handle, begin, end, src, dst;
    const char *table;
    Py_ssize_t size;
    int streaming;
    if (!PyArg_ParseTuple(args, "Ly#LLLLp", &handle, &table, &size, &begin, &end, &src, &dst, &streaming)) return NULL;
    Crew *crew = (Crew *)handle;
    pthread_mutex_lock(&crew->lock);
    int wanted = crew->queue || end - begin > SLICE ? crew->limit : 1;
    pthread_mutex_unlock(&crew->lock);
    if ((errno = hire(crew, wanted))) return PyErr_SetFromErrno(PyExc_OSError);
    Job *job = malloc(sizeof(Job) + size);
    if (!job) return PyErr_NoMemory();
    *job = (Job){.begin = begin, .end = end, .cursor = begin, .src = (char *)src, .dst = (char *)dst, .streaming = streaming};
    job->cancelled = !size && !src && !dst; /* it has nowhere to put its bytes */
    memcpy(job->table, table, size);
    pthread_mutex_lock(&crew->lock);
    if (crew->kind != COPY && !crew->queue) stream_at_once(crew, job);
    int ended = job->cursor == end;
    if (!ended) enqueue(crew, job);
    pthread_mutex_unlock(&crew->lock);
    if (ended) return free(job), PyLong_FromLong(0);
    (end - begin > SLICE ? pthread_cond_broadcast : pthread_cond_signal)(&crew->work);
    return PyLong_FromVoidPtr(job);
}

static PyObject *cancel(PyObject *self, PyObject *args) {
    long long handle, job_handle;
    if (!PyArg_ParseTuple(args, "LL", &handle, &job_handle)) return NULL;
    Crew *crew = (Crew *)handle;
    Job *job = (Job *)job_handle;
    Py_BEGIN_ALLOW_THREADS
    pthread_mutex_lock(&crew->lock);
    job->cancelled = 1;
    if (crew->kind == COPY && job->queued) {
        dequeue(crew, job);
        if (!job->busy) finish(crew, job);
    }
    while (job->busy) pthread_cond_wait(&crew->idle, &crew->lock);
    pthread_mutex_unlock(&crew->lock);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *collect(PyObject *self, PyObject *handle) {
    Crew *crew = PyLong_AsVoidPtr(handle);
    PyObject *list = crew ? PyList_New(0) : NULL;
    if (!list) return NULL;
    eventfd_t count;
    pthread_mutex_lock(&crew->lock);
    eventfd_read(crew->bell, &count);
    Job *job = crew->finished;
    crew->finished = NULL, crew->last = &crew->finished;
    pthread_mutex_unlock(&crew->lock);
    for (Job *next; job; job = next) {
        PyObject *entry = list ? Py_BuildValue("Li", (long long)job, job->error) : NULL;
        if (!entry || PyList_Append(list, entry)) Py_CLEAR(list);
        Py_XDECREF(entry);
        next = job->next;
        free(job);
    }
    return list;
}

static PyObject *refusal(PyObject *self, PyObject *handle) {
    Crew *crew = PyLong_AsVoidPtr(handle);
    if (!crew) return NULL;
    pthread_mutex_lock(&crew->lock);
    int error = crew->refusal;
    pthread_mutex_unlock(&crew->lock);
    return PyLong_FromLong(error);
}

static PyObject *close_crew(PyObject *self, PyObject *handle) {
    Crew *crew = PyLong_AsVoidPtr(handle);
    if (!crew) return NULL;
    Py_BEGIN_ALLOW_THREADS
    pthread_mutex_lock(&crew->lock);
    crew->stopping = 1;
    pthread_cond_broadcast(&crew->work);
    pthread_mutex_unlock(&crew->lock);
    if (crew->kind != COPY) shutdown(crew->socket, SHUT_RDWR);
    while (crew->started) pthread_join(crew->threads[--crew->started], NULL);
    Py_END_ALLOW_THREADS
    for (Job *job; (job = crew->queue); free(job)) dequeue(crew, job);
    for (Job *job; (job = crew->finished); free(job)) crew->finished = job->next;
    free(crew->bounce);
    free(crew);
    Py_RETURN_NONE;
}
