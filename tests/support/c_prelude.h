// What every module of PyTensor's C linker includes. c_prelude.py precompiles it for the tests.
// PyTensor's own trials of the compiler get the same flags, but not these folders.
#if __has_include(<Python.h>) && __has_include(<numpy/arrayobject.h>)
#include <Python.h>
// Python's header must come first.
#include <math.h>
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>
#include <numpy/npy_math.h>

#include <algorithm>
#include <vector>
#endif
