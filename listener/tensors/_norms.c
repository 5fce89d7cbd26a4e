/* The L2 norm of a float32 tensor. It runs on every gradient at every optimizer step, where going
 * through NumPy would cost more than the arithmetic. */

#include <Python.h>
#include <math.h>
#include <stdint.h>

/* The start of DLPack's DLManagedTensor, which is what a capsule named "dltensor" points to. */
typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} Tensor;

enum { DLPACK_CPU = 1, DLPACK_FLOAT = 2, DLPACK_PINNED = 3 };

/* A row is summed in float32, and the rows in double. That keeps the rounding small. */
#define ROW 4096
#define LANES 32
/* Other threads may run during a larger tensor. For a smaller one, getting the interpreter lock
 * back could take far longer than the sum. */
#define LARGE (1 << 20)

/* The sum waits for memory, and the CPU's own prefetching stops at the end of each page. A
 * prefetch past the tensor's end cannot fault. */
#ifdef __GNUC__
#define FETCH_AHEAD(address) __builtin_prefetch((const void *)((uintptr_t)(address) + 4096))
#else
#define FETCH_AHEAD(address)
#endif

#if defined(__x86_64__) && defined(__GLIBC__)
__attribute__((target_clones("avx2", "default")))
#endif
static double row_squares(const float *values, Py_ssize_t count)
{
    /* Independent partial sums, which the compiler keeps in several vector registers. */
    float lanes[LANES] = {0};
    Py_ssize_t at = 0;
    for (; at + LANES <= count; at += LANES) {
        FETCH_AHEAD(values + at);
        FETCH_AHEAD(values + at + LANES / 2);
        for (Py_ssize_t lane = 0; lane < LANES; lane++)
            lanes[lane] += values[at + lane] * values[at + lane];
    }
    double sum = 0;
    for (int lane = 0; lane < LANES; lane++)
        sum += lanes[lane];
    /* Outside this range, float32 squares may have overflowed or vanished. Start again. */
    if (!(sum > 1e-25 && sum < 1e35))
        sum = 0, at = 0;
#pragma omp simd reduction(+ : sum)
    for (Py_ssize_t rest = at; rest < count; rest++)
        sum += (double)values[rest] * values[rest];
    return sum;
}

static double norm(const float *values, int64_t count)
{
    double sum = 0;
    for (int64_t at = 0; at < count; at += ROW)
        sum += row_squares(values + at, (Py_ssize_t)Py_MIN(ROW, count - at));
    return sqrt(sum);
}

/* The number of elements, if they fill one block of memory in any order. Otherwise -1. */
static int64_t dense_size(const Tensor *tensor)
{
    int64_t size = 1, covered = 1;
    for (int axis = 0; axis < tensor->ndim; axis++)
        size *= tensor->shape[axis];
    while (tensor->strides && covered < size) {
        int axis = 0;
        while (axis < tensor->ndim && (tensor->shape[axis] == 1 || tensor->strides[axis] != covered))
            axis++;
        if (axis == tensor->ndim)
            return -1;
        covered *= tensor->shape[axis];
    }
    return size;
}

static PyObject *float32_norm(PyObject *module, PyObject *capsule)
{
    const Tensor *tensor = PyCapsule_GetPointer(capsule, "dltensor");
    if (!tensor)
        return NULL;
    int on_host = tensor->device_type == DLPACK_CPU || tensor->device_type == DLPACK_PINNED;
    int is_float32 = tensor->code == DLPACK_FLOAT && tensor->bits == 32 && tensor->lanes == 1;
    int64_t size = dense_size(tensor);
    const char *start = (const char *)tensor->data + tensor->byte_offset;
    if (!on_host || !is_float32 || size < 0 || !tensor->data || (uintptr_t)start % sizeof(float))
        Py_RETURN_NONE;
    PyThreadState *state = size > LARGE ? PyEval_SaveThread() : NULL;
    double result = norm((const float *)start, size);
    if (state)
        PyEval_RestoreThread(state);
    return PyFloat_FromDouble(result);
}

static PyMethodDef methods[] = {{"float32_norm", float32_norm, METH_O, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_norms", .m_methods = methods};

PyMODINIT_FUNC PyInit__norms(void) { return PyModuleDef_Init(&definition); }
