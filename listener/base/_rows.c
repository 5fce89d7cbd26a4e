/* The loops over each logged value. They hold the interpreter lock, so the trainer waits for them
 * in whichever thread they run. `rows.py` has the same functions in Python. */

#include <Python.h>

static PyObject *plain_copy(PyObject *module, PyObject *metrics)
{
    PyObject *value;
    Py_ssize_t place = 0;
    if (!PyDict_CheckExact(metrics))
        Py_RETURN_NONE;
    /* The copy is what is checked, because another thread may change the original. */
    PyObject *row = PyDict_Copy(metrics);
    while (row && PyDict_Next(row, &place, NULL, &value))
        if (!PyFloat_CheckExact(value) && !PyLong_CheckExact(value)) {
            Py_DECREF(row);
            Py_RETURN_NONE;
        }
    return row;
}

static int is_entry(PyObject *entry)
{
    return PyTuple_CheckExact(entry) && PyTuple_GET_SIZE(entry) == 3 &&
           PyFloat_Check(PyTuple_GET_ITEM(entry, 1)) && PyDict_CheckExact(PyTuple_GET_ITEM(entry, 2));
}

/* Appends a row to `columns`, a dict of lists. Returns 0 if it does not fit, and -1 on an error. */
static int append_row(PyObject *columns, PyObject *row)
{
    PyObject *name, *value, *expected, *column;
    Py_ssize_t in_row = 0, in_columns = 0;
    if (PyDict_GET_SIZE(row) != PyDict_GET_SIZE(columns))
        return 0;
    while (PyDict_Next(row, &in_row, &name, &value) &&
           PyDict_Next(columns, &in_columns, &expected, &column)) {
        if (name != expected && !(PyUnicode_CheckExact(name) && !PyUnicode_Compare(name, expected)))
            return 0;
        if (!PyFloat_CheckExact(value) && !PyLong_CheckExact(value))
            return 0;
        PyObject *number = PyNumber_Float(value);
        if (!number && PyErr_ExceptionMatches(PyExc_OverflowError)) {
            PyErr_Clear();
            return 0;
        }
        int failed = !number || PyList_Append(column, number);
        Py_XDECREF(number);
        if (failed)
            return -1;
    }
    return 1;
}

/* Gives `columns` an empty list for each name of `row`. Returns what `append_row` does. */
static int add_columns(PyObject *columns, PyObject *row)
{
    PyObject *name;
    Py_ssize_t place = 0;
    while (PyDict_Next(row, &place, &name, NULL)) {
        if (!PyUnicode_CheckExact(name))
            return 0;
        PyObject *column = PyList_New(0);
        int failed = !column || PyDict_SetItem(columns, name, column);
        Py_XDECREF(column);
        if (failed)
            return -1;
    }
    return 1;
}

static PyObject *table_of(PyObject *module, PyObject *arguments)
{
    PyObject *entries;
    double epoch;
    if (!PyArg_ParseTuple(arguments, "O!d", &PyList_Type, &entries, &epoch))
        return NULL;
    PyObject *steps = PyList_New(0), *times = PyList_New(0), *columns = PyDict_New();
    int fits = steps && times && columns ? 1 : -1;
    for (Py_ssize_t at = 0; fits > 0 && at < PyList_GET_SIZE(entries); at++) {
        PyObject *entry = PyList_GET_ITEM(entries, at);
        fits = is_entry(entry);
        if (fits && !at)
            fits = add_columns(columns, PyTuple_GET_ITEM(entry, 2));
        if (fits > 0)
            fits = append_row(columns, PyTuple_GET_ITEM(entry, 2));
        if (fits > 0) {
            PyObject *time = PyFloat_FromDouble(epoch + PyFloat_AS_DOUBLE(PyTuple_GET_ITEM(entry, 1)));
            if (!time || PyList_Append(times, time) || PyList_Append(steps, PyTuple_GET_ITEM(entry, 0)))
                fits = -1;
            Py_XDECREF(time);
        }
    }
    PyObject *table = NULL;
    if (fits > 0)
        table = Py_BuildValue("{sOsOsO}", "steps", steps, "times", times, "values", columns);
    else if (!fits)
        table = Py_NewRef(Py_None);
    Py_XDECREF(steps);
    Py_XDECREF(times);
    Py_XDECREF(columns);
    return table;
}

static PyMethodDef methods[] = {
    {"plain_copy", plain_copy, METH_O, NULL}, {"table_of", table_of, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_rows", .m_methods = methods};

PyMODINIT_FUNC PyInit__rows(void) { return PyModuleDef_Init(&definition); }
