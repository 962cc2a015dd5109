/* Checks of a block table. With cold caches, numpy spends on these all the time that a call may take. */

static PyObject *pack_slots(PyObject *self, PyObject *list) {
    Py_ssize_t count = PyList_Size(list);
    PyObject *packed = count < 0 ? NULL : PyBytes_FromStringAndSize(NULL, count * sizeof(int64_t));
    if (!packed) return NULL;
    int64_t *slots = (int64_t *)PyBytes_AsString(packed);
    for (Py_ssize_t n = 0; n < count; n++) {
        PyObject *item = PyList_GetItem(list, n);
        Py_XINCREF(item);
        slots[n] = item ? PyLong_AsLongLong(item) : -1;
        Py_XDECREF(item);
        if (slots[n] == -1 && PyErr_Occurred()) {
            Py_DECREF(packed);
            return NULL;
        }
    }
    return packed;
}

static PyObject *stray_slot(PyObject *self, PyObject *args) {
    Py_buffer table;
    long long limit;
    if (!PyArg_ParseTuple(args, "y*L", &table, &limit)) return NULL;
    const int64_t *slot = table.buf, *end = slot + table.len / sizeof(int64_t);
    while (slot < end && *slot >= -1 && *slot < limit) slot++;
    PyObject *result = slot < end ? PyLong_FromLongLong(*slot) : Py_NewRef(Py_None);
    PyBuffer_Release(&table);
    return result;
}

static PyObject *repeated_slot(PyObject *self, PyObject *args) {
    Py_buffer table;
    long long limit;
    if (!PyArg_ParseTuple(args, "y*L", &table, &limit)) return NULL;
    const int64_t *slot = table.buf, *end = slot + table.len / sizeof(int64_t);
    uint8_t *seen = calloc(limit / 8 + 1, 1);
    for (; seen && slot < end; slot++) {
        if (*slot < 0 || *slot >= limit) continue;
        if (seen[*slot / 8] >> *slot % 8 & 1) break;
        seen[*slot / 8] |= 1 << *slot % 8;
    }
    PyObject *result = !seen ? PyErr_NoMemory() : slot < end ? PyLong_FromLongLong(*slot) : Py_NewRef(Py_None);
    free(seen);
    PyBuffer_Release(&table);
    return result;
}
