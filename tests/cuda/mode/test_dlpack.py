"""DLPack, with libraries for the CPU as the other party. test_other_libraries.py needs a card."""

import ctypes
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytensor.tensor as pt
import pytest

import pytensor_ops as po
from pytensor_ops.cuda import _arrays, _device, _dlpack, _driver
from pytensor_ops.program._arrays import subarray, transpose
from tests.cuda.mode.checks import compiled
from tests.support import gpu
from tests.support.backends import first_line

pytestmark = [pytest.mark.cuda, pytest.mark.simulator]
X = np.arange(12.0).reshape(3, 4)
LEAVING = po.cuda.mode(strict=True, device_outputs=True)


def uploaded(value):
    with _device.gpu():
        return _arrays.upload(np.asarray(value))


def relabelled(capsule, old, new):
    """An exporter that claims another kind of device for it: 1 is the CPU, and 2 is CUDA."""
    tensor = _dlpack.tensor_in(capsule)
    assert (tensor.device_type, tensor.device_id) == (old, 0)
    tensor.device_type = new
    return SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (new, 0))


def read_by_numpy(capsule):
    """An array that must not be looked into, since its elements are on the device."""
    return np.from_dlpack(relabelled(capsule, 2, 1))


class Foreign:
    """It offers nothing but DLPack, and notes the streams that it is asked to serve."""

    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream):
        self.streams.append(stream)
        return self.array.__dlpack__(stream=stream)


@pytest.mark.parametrize("value", [X, X > 5, X.astype("uint8"), np.float32(2), X[:0]], ids=str)
def test_an_export_describes_the_same_memory_and_keeps_it_alive(value):
    array = uploaded(value)
    theirs, pointer, alive = read_by_numpy(array.__dlpack__()), array.pointer, weakref.ref(array)
    seen = theirs.shape, theirs.dtype, theirs.ctypes.data if value.size else 0
    del array
    assert seen == (value.shape, value.dtype, pointer) and (alive() or not value.size)
    del theirs
    gc.collect()
    assert alive() is None


def test_a_view_made_by_pytorch_comes_back_without_a_copy():
    torch = pytest.importorskip("torch", reason="the tests have it under Python 3.11")
    function, alive = compiled([x := pt.matrix()], 2 * x), weakref.ref(array := uploaded(X))
    theirs = torch.from_dlpack(relabelled(array.__dlpack__(), 2, 1))
    assert theirs.data_ptr() == array.pointer and theirs.dtype == torch.float64
    del array
    with gpu.driver_log() as log:
        result = function(relabelled(theirs[1:, ::2].T.__dlpack__(), 1, 2))
    np.testing.assert_array_equal(result, 2 * X[1:, ::2].T)
    assert log["transfers"] == [-result.nbytes]
    del theirs
    gc.collect()
    assert alive() is None


def test_an_export_copies_only_if_asked_to():
    array = uploaded(X)
    address = read_by_numpy(array.__dlpack__(copy=True, max_version=(1, 0))).ctypes.data
    assert address != array.pointer and array.__dlpack_device__() == (2, 0)
    assert "get()" in first_line(BufferError, lambda: array.__dlpack__(dl_device=(1, 0)))
    assert "ambiguous" in first_line(ValueError, lambda: array.__dlpack__(stream=0))


@pytest.mark.parametrize("asks", [True, False])
def test_the_consumers_stream_waits_and_the_host_does_not(asks):
    x, stream, seen = pt.matrix(), ctypes.c_void_p(), np.zeros_like(X)
    result, driver = compiled([x], 2 * x, LEAVING)(uploaded(X)), _driver.library()
    with _device.gpu():
        driver.cuStreamCreate(ctypes.byref(stream), 1)
    with gpu.driver_log() as log:
        result.__dlpack__(stream=stream.value if asks else -1)
    with _device.gpu():
        driver.cuMemcpyDtoHAsync_v2(seen.ctypes.data, result.pointer, seen.nbytes, stream)
    assert log["waits"] == [] and (seen == 2 * X).all() == asks


@pytest.mark.parametrize("trusted", [False, True])
def test_an_input_is_not_copied_and_its_owner_orders_the_streams(trusted):
    function = compiled([x := pt.matrix()], 2 * x, LEAVING, trust_input=trusted)
    given = Foreign(transpose(subarray(uploaded(X), slice(1, None)), (1, 0)))
    launches = gpu.launch_count()
    with gpu.driver_log() as log:
        result = function(given)
    # The one wait is for our own work, before its owner may change the input.
    assert (log["transfers"], log["waits"], gpu.launch_count() - launches) == ([], [0], 1)
    assert given.streams == [1]
    np.testing.assert_array_equal(result, 2 * X[1:].T)
    assert "dimensions" in first_line(TypeError, compiled([x], x), Foreign(uploaded(X[0])))
