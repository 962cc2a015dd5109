/* Checks of block tables and plans. With cold caches, numpy spends on these all the time that a call may take. */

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

/* `edges` holds the start and the end of each region, in order. */
static int in_region(const Py_buffer *edges, uint64_t begin, uint64_t end) {
    const uint64_t *edge = edges->buf;
    Py_ssize_t low = 0, high = edges->len / (2 * sizeof(uint64_t));
    while (low < high) {
        Py_ssize_t middle = (low + high) / 2;
        if (edge[2 * middle] <= begin) low = middle + 1;
        else high = middle;
    }
    return low && end <= edge[2 * low - 1];
}

/* Whether `extent` bytes at each base plus each offset lie in a region. A base's offsets must all lie in one, unless
 * it is the only base, as in a plan made from fragments. */
static PyObject *inside(PyObject *self, PyObject *args) {
    Py_buffer edges, bases, offsets;
    long long extent;
    if (!PyArg_ParseTuple(args, "y*y*y*L", &edges, &bases, &offsets, &extent)) return NULL;
    const uint64_t *base = bases.buf, *offset = offsets.buf; /* unsigned, so that a negative number is a huge one */
    Py_ssize_t base_count = bases.len / sizeof(uint64_t), offset_count = offsets.len / sizeof(uint64_t);
    uint64_t low = UINT64_MAX, high = 0, bits = extent;
    for (Py_ssize_t n = 0; n < offset_count; n++) low = MIN(low, offset[n]), high = offset[n] > high ? offset[n] : high;
    for (Py_ssize_t n = 0; n < base_count; n++) bits |= base[n];
    int good = !((bits | high) >> 60);
    if (base_count == 1)
        for (Py_ssize_t n = 0; good && n < offset_count; n++) good = in_region(&edges, *base + offset[n], *base + offset[n] + extent);
    else
        for (Py_ssize_t n = 0; good && n < base_count; n++) good = in_region(&edges, base[n] + low, base[n] + high + extent);
    PyBuffer_Release(&edges), PyBuffer_Release(&bases), PyBuffer_Release(&offsets);
    return PyBool_FromLong(good);
}
