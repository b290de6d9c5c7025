// Support for the code that _c_code.py emits. abi.h is pasted in before this.
#ifndef PYTENSOR_OPS_C_BRIDGE_H
#define PYTENSOR_OPS_C_BRIDGE_H

static_assert(sizeof(npy_intp) == sizeof(int64_t), "pytensor_ops needs a 64-bit platform");

static po_tensor po_describe(PyArrayObject* array) {
  const int64_t dtype = 256 * PyArray_DESCR(array)->kind + PyArray_ITEMSIZE(array);
  return {PyArray_DATA(array), dtype, PyArray_NDIM(array), (int64_t*)PyArray_DIMS(array),
          (const int64_t*)PyArray_STRIDES(array)};
}

// These two return whether they have set a Python exception.

static bool po_raise(int status) {
  if (status == PO_OK) return false;
  PyObject* types[] = {PyExc_ValueError,   PyExc_TypeError,         PyExc_MemoryError,
                       PyExc_RuntimeError, PyExc_KeyboardInterrupt, PyExc_IndexError};
  PyErr_SetString(types[status - PO_VALUE_ERROR], po_error_message());
  return true;
}

// Keeps the `offered` input, or without one the array of an earlier call, if it fits.
static bool po_allocate_output(PyArrayObject** array, PyArrayObject* offered, int type,
                               const po_call* call, int index) {
  po_tensor* tensor = call->outputs + index;
  npy_intp* shape = (npy_intp*)tensor->shape;
  if (offered) {
    Py_INCREF(offered);
    Py_XDECREF(*array);
    *array = offered;
  }
  if (!*array || !PyArray_ISCARRAY(*array) || PyArray_NDIM(*array) != tensor->ndim ||
      !PyArray_CompareLists(PyArray_DIMS(*array), shape, tensor->ndim)) {
    Py_XDECREF(*array);
    *array = (PyArrayObject*)PyArray_EMPTY(tensor->ndim, shape, type, 0);
    if (!*array) {
      const long long bytes = PyArray_MultiplyList(shape, tensor->ndim) * (tensor->dtype % 256);
      PyErr_Format(PyExc_MemoryError, "%s: cannot allocate %lld bytes", call->function, bytes);
      return true;
    }
  }
  tensor->data = PyArray_DATA(*array);
  return false;
}

#endif
