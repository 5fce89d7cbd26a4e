/* Journals a steady flow of rows without the interpreter lock. `steady.py` says when, and why.
 *
 * The rows stay in the queue, and this holds a copy of their numbers. `follow` adds to it while it
 * holds the interpreter lock, and `journal` reads them without it. They share only atomic fields. */

#include <Python.h>
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdatomic.h>
#include <stdint.h>
#include <unistd.h>

enum {
    CELLS = 4096,    /* A row takes one for its step, one for its time, and one for each value. */
    DIGITS = 32,     /* Room for a number and its comma. */
    HEAD = 20,       /* What `journal/records.py` puts before a payload. */
    MARKER_STEP = 8, /* Where `core/resume.py` keeps the step in its file. */
    TICKS = 25,      /* The diagnosis gets the rows only afterwards, so a flow is short. */
    IDLE_TICKS = 5,
};

typedef union {
    long long step;
    double number;
} Cell;

typedef struct {
    PyObject_HEAD
    PyObject *queue, *names, *pieces;
    PyThread_type_lock wakeup;
    char *record;
    Py_ssize_t width;
    double epoch;
    long long step;
    int is_woken;
    atomic_int is_open, rows;
    atomic_llong number;
    Cell cells[CELLS];
} Flow;

static uint32_t crc_table[256];

/* Copies an entry of the queue into `cells`, if it goes on as the others did. */
static int copy_entry(Flow *flow, PyObject *entry, Cell *cells)
{
    if (!PyTuple_CheckExact(entry) || PyTuple_GET_SIZE(entry) != 3)
        return 0;
    PyObject *step = PyTuple_GET_ITEM(entry, 0), *clock = PyTuple_GET_ITEM(entry, 1);
    PyObject *row = PyTuple_GET_ITEM(entry, 2), *name, *value;
    if (!PyLong_CheckExact(step) || !PyFloat_CheckExact(clock) || !PyDict_CheckExact(row) ||
        PyDict_GET_SIZE(row) != flow->width - 2)
        return 0;
    cells[0].step = PyLong_AsLongLong(step);
    cells[1].number = flow->epoch + PyFloat_AS_DOUBLE(clock);
    if (cells[0].step <= flow->step)
        return 0;
    for (Py_ssize_t place = 0, at = 0; PyDict_Next(row, &place, &name, &value); at++) {
        PyObject *expected = PyTuple_GET_ITEM(flow->names, at);
        if (name != expected && !(PyUnicode_CheckExact(name) && !PyUnicode_Compare(name, expected)))
            return 0;
        if (!PyFloat_CheckExact(value) && !PyLong_CheckExact(value))
            return 0;
        double number = cells[2 + at].number = PyFloat_AsDouble(value);
        /* JSON has no NaN, and "-0" would be read as an integer. */
        if (PyErr_Occurred() || !isfinite(number) || (number == 0 && signbit(number)))
            return 0;
    }
    flow->step = cells[0].step;
    return 1;
}

static PyObject *follow(Flow *flow, PyObject *unused)
{
    /* The copies are always those of the queue's first entries, whichever threads have added them. */
    for (int row = flow->rows; flow->is_open && row < PySequence_Size(flow->queue); row++) {
        PyObject *entry = PySequence_GetItem(flow->queue, row);
        int fits = entry && (row + 1) * flow->width <= CELLS;
        if (fits && copy_entry(flow, entry, flow->cells + row * flow->width))
            flow->rows = row + 1;
        else
            flow->is_open = 0;
        Py_XDECREF(entry);
    }
    PyErr_Clear(); /* A number that is too large. The usual way reports it. */
    return PyBool_FromLong(flow->is_open);
}

static PyObject *end(Flow *flow, PyObject *unused)
{
    flow->is_open = 0;
    if (!flow->is_woken) {
        flow->is_woken = 1;
        PyThread_release_lock(flow->wakeup);
    }
    Py_RETURN_NONE;
}

static char *put_piece(char *to, Flow *flow, Py_ssize_t at)
{
    PyObject *piece = PyTuple_GET_ITEM(flow->pieces, at);
    memcpy(to, PyBytes_AS_STRING(piece), PyBytes_GET_SIZE(piece));
    return to + PyBytes_GET_SIZE(piece);
}

/* Seventeen digits give the same double back. The locale's decimal point becomes a full stop. */
static char *put_number(char *to, double number)
{
    char text[2 * DIGITS];
    snprintf(text, sizeof text, "%.17g", number);
    for (char *from = text; *from; from++)
        if ((*from >= '0' && *from <= '9') || *from == '-' || *from == '+' || *from == 'e')
            *to++ = *from;
        else if (to[-1] != '.')
            *to++ = '.';
    return to;
}

static void put_little(char *to, uint64_t number, int bytes)
{
    for (int at = 0; at < bytes; at++)
        to[at] = (char)(number >> 8 * at);
}

/* Makes the record of the rows from `first` to before `stop`, and returns its size. */
static size_t encode(Flow *flow, int first, int stop)
{
    char *record = flow->record, *to = put_piece(record + HEAD, flow, 0);
    to = put_number(to, flow->cells[(stop - 1) * flow->width + 1].number);
    for (Py_ssize_t column = 0; column < flow->width; column++) {
        to = put_piece(to, flow, 1 + column);
        for (int row = first; row < stop; row++) {
            Cell cell = flow->cells[row * flow->width + column];
            if (row > first)
                *to++ = ',';
            to = column ? put_number(to, cell.number) : to + snprintf(to, DIGITS, "%lld", cell.step);
        }
    }
    to = put_piece(to, flow, 1 + flow->width);
    memcpy(record, "\xffTM\x01", 4);
    put_little(record + 8, flow->number, 8);
    put_little(record + 16, to - record - HEAD, 4);
    uint32_t crc = UINT32_MAX;
    for (char *from = record + 8; from < to; from++)
        crc = crc_table[(crc ^ (unsigned char)*from) & 255] ^ crc >> 8;
    put_little(record + 4, ~crc, 4);
    return to - record;
}

static int write_whole(int file, const char *data, size_t size)
{
    while (size) {
        ssize_t done = write(file, data, size);
        if (done < 0 && errno == EINTR)
            continue;
        if (done <= 0)
            return 0;
        data += done, size -= done;
    }
    return 1;
}

static PyObject *journal(Flow *flow, PyObject *arguments)
{
    PyObject *marker_file;
    int file, marker = -1, written = 0, failed = 0;
    double pause, tick;
    long long size = 0;
    if (!PyArg_ParseTuple(arguments, "iOdd", &file, &marker_file, &pause, &tick))
        return NULL;
    if (marker_file != Py_None) {
        /* A copy, because its number could go to another file while a disk keeps us waiting. */
        if ((marker = PyObject_AsFileDescriptor(marker_file)) >= 0)
            marker = fcntl(marker, F_DUPFD_CLOEXEC, 0);
        PyErr_Clear();
    }
    Py_BEGIN_ALLOW_THREADS
    for (int goes_on = 1, ticks = 0, idle = 0; goes_on && !failed; pause = tick) {
        PyThread_acquire_lock_timed(flow->wakeup, pause > 0 ? (PY_TIMEOUT_T)(pause * 1e6) : 0, 0);
        int is_open = flow->is_open, rows = flow->rows;
        idle = rows == written ? idle + 1 : 0;
        goes_on = is_open && ++ticks < TICKS && idle < IDLE_TICKS;
        if (rows == written)
            continue;
        size_t length = encode(flow, written, rows);
        size += length;
        if ((failed = !write_whole(file, flow->record, length)))
            continue;
        flow->number++;
        written = rows;
        char step[8];
        put_little(step, flow->cells[(rows - 1) * flow->width].step, 8);
        if (marker >= 0 && pwrite(marker, step, 8, MARKER_STEP) < 0)
            goes_on = 0;
    }
    flow->is_open = 0;
    if (marker >= 0)
        close(marker);
    Py_END_ALLOW_THREADS
    return Py_BuildValue("iLN", written, size, PyBool_FromLong(failed));
}

static PyObject *get_number(Flow *flow, void *unused) { return PyLong_FromLongLong(flow->number); }

static int set_number(Flow *flow, PyObject *number, void *unused)
{
    flow->number = number ? PyLong_AsLongLong(number) : 0;
    return PyErr_Occurred() ? -1 : 0;
}

static void destroy(Flow *flow)
{
    Py_XDECREF(flow->queue);
    Py_XDECREF(flow->names);
    Py_XDECREF(flow->pieces);
    if (flow->wakeup)
        PyThread_free_lock(flow->wakeup);
    PyMem_Free(flow->record);
    PyObject_Free(flow);
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    PyObject *queue, *names, *pieces;
    long long step;
    double epoch;
    if (!PyArg_ParseTuple(arguments, "OO!O!Ld", &queue, &PyTuple_Type, &names, &PyTuple_Type,
                          &pieces, &step, &epoch))
        return NULL;
    Py_ssize_t width = 2 + PyTuple_GET_SIZE(names), size = HEAD + (CELLS + 1) * DIGITS;
    int is_sound = PyTuple_GET_SIZE(pieces) == width + 2 && step >= 0;
    for (Py_ssize_t at = 0; is_sound && at < width + 2; at++) {
        is_sound = PyBytes_Check(PyTuple_GET_ITEM(pieces, at)) &&
                   (at >= width - 2 || PyUnicode_CheckExact(PyTuple_GET_ITEM(names, at)));
        size += is_sound ? PyBytes_GET_SIZE(PyTuple_GET_ITEM(pieces, at)) : 0;
    }
    if (!is_sound)
        return PyErr_Format(PyExc_ValueError, "the pieces do not go with the names");
    Flow *flow = PyObject_New(Flow, type);
    if (!flow)
        return NULL;
    flow->queue = Py_NewRef(queue), flow->names = Py_NewRef(names), flow->pieces = Py_NewRef(pieces);
    flow->width = width, flow->epoch = epoch, flow->step = step;
    flow->is_woken = 0;
    atomic_init(&flow->is_open, 1);
    atomic_init(&flow->rows, 0);
    atomic_init(&flow->number, 0);
    flow->record = PyMem_Malloc(size);
    flow->wakeup = PyThread_allocate_lock();
    if (!flow->record || !flow->wakeup) {
        Py_DECREF(flow);
        return PyErr_NoMemory();
    }
    PyThread_acquire_lock(flow->wakeup, NOWAIT_LOCK);
    return (PyObject *)flow;
}

static PyMethodDef methods[] = {
    {"follow", (PyCFunction)follow, METH_NOARGS, NULL},
    {"end", (PyCFunction)end, METH_NOARGS, NULL},
    {"journal", (PyCFunction)journal, METH_VARARGS, NULL},
    {NULL},
};
static PyGetSetDef properties[] = {{"number", (getter)get_number, (setter)set_number}, {NULL}};
static PyTypeObject flow_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "trainmon.listener.delivery._steady.Flow",
    .tp_basicsize = sizeof(Flow),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = create,
    .tp_dealloc = (destructor)destroy,
    .tp_methods = methods,
    .tp_getset = properties,
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_steady", .m_size = -1};

PyMODINIT_FUNC PyInit__steady(void)
{
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++)
            crc = crc & 1 ? 0xEDB88320 ^ crc >> 1 : crc >> 1;
        crc_table[byte] = crc;
    }
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &flow_type))
        Py_CLEAR(module);
    return module;
}
