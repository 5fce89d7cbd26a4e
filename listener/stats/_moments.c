/* The extremes, sign counts and sums of float32 values, in one pass where NumPy takes ten, and the
   counts of their histogram. */

#include <Python.h>
#include <math.h>

/* A row is summed in float32, and the rows in double. That keeps the rounding small. */
#define ROW 512

typedef struct {
    float low, high;
    Py_ssize_t positive, negative;
    double sum, magnitudes, squares;
} Totals;

/* Where the loader can choose by the processor. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define CLONED __attribute__((target_clones("avx2", "default")))
#else
#define CLONED
#endif

CLONED static void add_row(Totals *totals, const float *values, int count, float centre)
{
    float low = totals->low, high = totals->high, sum = 0, magnitudes = 0, squares = 0;
    int positive = 0, negative = 0;
    /* It lets the compiler reorder the sums for vector instructions. It starts no thread. */
#pragma omp simd reduction(min : low) reduction(max : high) \
    reduction(+ : positive, negative, sum, magnitudes, squares)
    for (int at = 0; at < count; at++) {
        float value = values[at], centred = value - centre;
        low = low < value ? low : value;
        high = high > value ? high : value;
        positive += value > 0;
        negative += value < 0;
        sum += centred;
        magnitudes += fabsf(value);
        squares += centred * centred;
    }
    totals->low = low;
    totals->high = high;
    totals->positive += positive;
    totals->negative += negative;
    totals->sum += sum;
    totals->magnitudes += magnitudes;
    totals->squares += squares;
}

static PyObject *summarize(PyObject *module, PyObject *arguments)
{
    Py_buffer buffer;
    float centre;
    if (!PyArg_ParseTuple(arguments, "y*f", &buffer, &centre))
        return NULL;
    Totals totals = {.low = INFINITY, .high = -INFINITY};
    const float *values = buffer.buf;
    Py_ssize_t count = buffer.len / (Py_ssize_t)sizeof(float);
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t at = 0; at < count; at += ROW)
        add_row(&totals, values + at, (int)Py_MIN(ROW, count - at), centre);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&buffer);
    return Py_BuildValue("ffnnddd", totals.low, totals.high, totals.positive, totals.negative,
                         totals.sum, totals.magnitudes, totals.squares);
}

#define MOST_BINS 2048

/* Arithmetic only finds the nearest edge. A comparison tells the side, so that nothing rounds. */
static int exact_bin(double value, const double *edges, int bins)
{
    double place = (value - edges[0]) / (edges[bins] - edges[0]) * bins + 0.5;
    int nearest = !(place >= 0) ? 0 : place < bins ? (int)place : bins;
    int bin = nearest - (value < edges[nearest]);
    return Py_MAX(0, Py_MIN(bin, bins - 1));
}

CLONED static void add_counts(Py_ssize_t *counts, const double *edges, int bins,
                              const float *values, int count)
{
    double width = edges[bins] - edges[0];
    float low = edges[0], rest = edges[0] - low, scale = width > 1e-25 ? bins / width : NAN;
    /* From 2^15 on, a float's bits count in steps of 1/256. So these are in 256ths of a bin. */
    uint32_t places[ROW];
    for (int at = 0; at < count; at++) {
        union { float number; uint32_t bits; } place = {(values[at] - low - rest) * scale + 0x1p15f};
        places[at] = place.bits - 0x47000000;
    }
    for (int at = 0; at < count; at++) {
        if (places[at] % 256 && places[at] / 256 < (uint32_t)bins)
            counts[places[at] / 256]++;
        else if (isfinite(values[at]))
            counts[exact_bin(values[at], edges, bins)]++;
    }
}

static PyObject *count_evenly(PyObject *module, PyObject *arguments)
{
    Py_buffer buffer;
    PyObject *list, *result = NULL;
    double edges[MOST_BINS + 1];
    Py_ssize_t counts[MOST_BINS];
    if (!PyArg_ParseTuple(arguments, "y*O!", &buffer, &PyList_Type, &list))
        return NULL;
    Py_ssize_t bins = PyList_GET_SIZE(list) - 1, read = 0;
    while (read <= Py_MIN(bins, MOST_BINS) && PyFloat_Check(PyList_GET_ITEM(list, read))) {
        edges[read] = PyFloat_AS_DOUBLE(PyList_GET_ITEM(list, read));
        read++;
    }
    if (bins < 1 || read != bins + 1) {
        PyErr_Format(PyExc_ValueError, "the edges must be 2 to %d floats", MOST_BINS + 1);
    } else if ((result = PyList_New(bins))) {
        const float *values = buffer.buf;
        Py_ssize_t count = buffer.len / (Py_ssize_t)sizeof(float);
        memset(counts, 0, bins * sizeof *counts);
        /* This takes microseconds. Letting go of the GIL would cost more. */
        for (Py_ssize_t at = 0; at < count; at += ROW)
            add_counts(counts, edges, (int)bins, values + at, (int)Py_MIN(ROW, count - at));
        for (Py_ssize_t at = 0; result && at < bins; at++) {
            PyObject *number = PyLong_FromSsize_t(counts[at]);
            if (number)
                PyList_SET_ITEM(result, at, number);
            else
                Py_CLEAR(result);
        }
    }
    PyBuffer_Release(&buffer);
    return result;
}

static PyMethodDef methods[] = {
    {"summarize", summarize, METH_VARARGS, NULL},
    {"count_evenly", count_evenly, METH_VARARGS, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_moments", .m_methods = methods};

PyMODINIT_FUNC PyInit__moments(void) { return PyModuleDef_Init(&definition); }
