"""The simulator's streams find a missing wait, and its captures refuse what a card's would."""

import ctypes
from ctypes import byref, c_size_t, c_ulonglong, c_void_p

import numpy as np
import pytest

from pytensor_ops.cuda import _arrays, _device
from tests.support import gpu

pytestmark = [pytest.mark.cuda, pytest.mark.simulator]
BLOCKING, NON_BLOCKING, GLOBAL, RELAXED = 0, 1, 0, 2
UNSUPPORTED, INVALIDATED, UNJOINED, ISOLATION, IMPLICIT = 900, 901, 904, 905, 906


def made(function, *arguments):
    handle = c_void_p()
    assert getattr(gpu.simulator, function)(byref(handle), *arguments) == 0
    return handle


@pytest.fixture
def driver(cuda_driver):
    with _device.gpu():
        yield gpu.simulator


def fill(array, value, stream, monkeypatch):
    source = _arrays.upload(np.array(value))
    with monkeypatch.context() as patch:
        patch.setattr(_device.current().native, "stream", stream)
        array.assign(source)
    return source


def test_a_download_that_is_not_waited_for_is_stale(driver):
    array, pinned = _arrays.upload(np.array([7])), made("cuMemHostAlloc", c_size_t(8), 0)
    seen = ctypes.c_int64.from_address(pinned.value)
    driver.cuMemcpyDtoHAsync_v2(pinned, c_ulonglong(array.pointer), c_size_t(8), None)
    assert seen.value == 0
    driver.cuStreamSynchronize(None)
    assert seen.value == 7


@pytest.mark.parametrize(
    ("flags", "waits", "seen"),
    [(BLOCKING, False, 2), (NON_BLOCKING, False, 1), (NON_BLOCKING, True, 2)],
)
def test_the_legacy_stream_sees_another_only_if_it_waits(driver, monkeypatch, flags, waits, seen):
    array, stream = _arrays.upload(np.array([1])), made("cuStreamCreate", flags)
    source = fill(array, 2, stream, monkeypatch)
    if waits:
        driver.cuEventRecord(event := made("cuEventCreate", 0), stream)
        driver.cuStreamWaitEvent(None, event, 0)
    assert array.get() == seen
    driver.cuCtxSynchronize()
    assert array.get() == source.get()


def test_a_graph_runs_when_it_is_launched_and_not_before(driver, monkeypatch):
    array, stream = _arrays.upload(np.array([1])), made("cuStreamCreate", NON_BLOCKING)
    _device.current().collect()
    driver.cuStreamBeginCapture_v2(stream, RELAXED)
    source = fill(array, 2, stream, monkeypatch)
    graph = c_void_p()
    assert driver.cuStreamEndCapture(stream, byref(graph)) == 0
    assert driver.cuCtxSynchronize() == 0 and array.get() == 1
    driver.cuGraphLaunch(executable := made("cuGraphInstantiateWithFlags", graph, 0), None)
    driver.cuGraphExecDestroy(executable)
    assert array.get() == source.get()


def allocate(driver, stream, event):
    return driver.cuMemAlloc_v2(byref(c_ulonglong()), c_size_t(8))


ILLEGAL = {
    "waiting for the stream": (lambda d, s, e: d.cuStreamSynchronize(s), NON_BLOCKING, UNSUPPORTED),
    "waiting for the context": (lambda d, s, e: d.cuCtxSynchronize(), NON_BLOCKING, UNSUPPORTED),
    "the legacy stream": (lambda d, s, e: d.cuEventRecord(e, None), BLOCKING, IMPLICIT),
    "an outside event": (lambda d, s, e: d.cuStreamWaitEvent(s, e, 0), NON_BLOCKING, ISOLATION),
    "allocating": (allocate, NON_BLOCKING, UNSUPPORTED),
}


@pytest.mark.parametrize("name", ILLEGAL)
def test_an_illegal_call_spoils_a_capture(driver, name):
    action, flags, status = ILLEGAL[name]
    stream, event = made("cuStreamCreate", flags), made("cuEventCreate", 0)
    driver.cuEventRecord(event, None)
    assert driver.cuStreamBeginCapture_v2(stream, GLOBAL) == 0
    statuses = action(driver, stream, event), driver.cuStreamEndCapture(stream, byref(c_void_p()))
    assert statuses == (status, INVALIDATED)


def test_the_legacy_stream_cannot_capture(driver):
    assert driver.cuStreamBeginCapture_v2(None, RELAXED) == UNSUPPORTED


@pytest.mark.parametrize("rejoins", [True, False])
def test_a_stream_that_joins_a_capture_must_return(driver, monkeypatch, rejoins):
    first, second = (made("cuStreamCreate", NON_BLOCKING) for _ in range(2))
    array, event = _arrays.upload(np.array([1])), made("cuEventCreate", 0)
    driver.cuStreamBeginCapture_v2(first, RELAXED)
    driver.cuEventRecord(event, first), driver.cuStreamWaitEvent(second, event, 0)
    fill(array, 2, second, monkeypatch)
    if rejoins:
        driver.cuEventRecord(event, second), driver.cuStreamWaitEvent(first, event, 0)
    assert driver.cuStreamEndCapture(first, byref(c_void_p())) == (0 if rejoins else UNJOINED)
