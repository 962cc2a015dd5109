/* kvferry.native._native: the host copy loop, and the few steps of a request that are too slow in Python. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <poll.h>
#include <time.h>

#include "plan.h"

#include "checks.h"
#include "crew.h"

static PyObject *copy(PyObject *self, PyObject *args) {
    long long begin, end, src, dst;
    const char *table;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "y#LLLL", &table, &size, &begin, &end, &src, &dst)) return NULL;
    copy_range((const int64_t *)table, begin, end, (const char *)src, (char *)dst, 0);
    Py_RETURN_NONE;
}

static PyObject *alignments(PyObject *self, PyObject *args) {
    long long begin, end, src, dst;
    const char *table;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "y#LLLL", &table, &size, &begin, &end, &src, &dst)) return NULL;
    int64_t *words = malloc(size + 1); /* a part is longer than its two words here */
    if (!words) return PyErr_NoMemory();
    int64_t count = align_range((const int64_t *)table, begin, end, src, dst, words);
    PyObject *result = PyBytes_FromStringAndSize((const char *)words, count * sizeof(int64_t));
    free(words);
    return result;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static PyObject *spin(PyObject *self, PyObject *args) {
    struct pollfd wanted = {.events = POLLIN};
    double seconds;
    int ready;
    if (!PyArg_ParseTuple(args, "id", &wanted.fd, &seconds)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (double end = now() + seconds; !(ready = poll(&wanted, 1, 0)) && now() < end;) sched_yield();
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(ready);
}

static PyMethodDef methods[] = {
    {"open", open_crew, METH_VARARGS},
    {"submit", submit, METH_VARARGS},
    {"cancel", cancel, METH_VARARGS},
    {"collect", collect, METH_O},
    {"refusal", refusal, METH_O},
    {"close", close_crew, METH_O},
    {"copy", copy, METH_VARARGS},
    {"alignments", alignments, METH_VARARGS},
    {"spin", spin, METH_VARARGS},
    {"pack_slots", pack_slots, METH_O},
    {"stray_slot", stray_slot, METH_VARARGS},
    {"repeated_slot", repeated_slot, METH_VARARGS},
    {"inside", inside, METH_VARARGS},
    {NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&module); }
