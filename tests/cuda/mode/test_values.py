"""What goes into and comes out of a function: arrays on the device, and shared variables."""

import copy
import pickle
import threading
from types import SimpleNamespace

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_ops as po
from pytensor_ops.cuda import _device
from tests.cuda.mode.checks import STRICT, compiled
from tests.support import gpu
from tests.support.backends import QUICK, first_line
from tests.support.processes import script

pytestmark = pytest.mark.cuda
simulated = pytest.mark.simulator
LEAVING = po.cuda.mode(strict=True, device_outputs=True)
X = np.arange(12.0).reshape(3, 4)


def on_device(value):
    return compiled([x := pt.as_tensor(value).type()], x, LEAVING)(value)


def foreign(array, **changes):
    interface = array.__cuda_array_interface__ | changes
    return SimpleNamespace(__cuda_array_interface__=interface, owner=array)


def doubling(mode=STRICT, **options):
    return compiled([x := pt.matrix()], 2 * x, mode, **options)


def test_pycudas_arrays_are_inputs():
    from pycuda.gpuarray import to_gpu

    with _device.gpu():
        array = to_gpu(X)
        np.testing.assert_array_equal(doubling()(array[::2, 1:]), 2 * X[::2, 1:])
        del array


@simulated
@pytest.mark.parametrize(("stream", "waits"), [(None, [0]), (1, []), (2, [2]), (0xBEEF, [0xBEEF])])
def test_a_foreign_input_is_awaited_and_not_copied(stream, waits):
    function, array = doubling(LEAVING), on_device(X)
    turned = foreign(array, shape=(4, 3), strides=(8, 32), stream=stream)
    launches = gpu.launch_count()
    with gpu.driver_log() as log:
        result = function(turned)
    # The last wait is for our own work, before its owner may change the input.
    assert (log["transfers"], log["waits"], gpu.launch_count() - launches) == ([], [*waits, 0], 1)
    np.testing.assert_array_equal(result, 2 * X.T)


def test_bad_inputs():
    function, array = doubling(), on_device(X)
    pointer = array.__cuda_array_interface__["data"][0]
    for bad, kind, words in [
        (on_device(X[0]), TypeError, "number of dimensions"),
        (foreign(array, typestr="<c16"), TypeError, "losing precision"),
        (foreign(array, data=(pointer + 4, False)), TypeError, "aligned"),
        (foreign(array, mask=array), TypeError, "no mask"),
        (foreign(array, data=(X.ctypes.data, False)), ValueError, "in no GPU's memory"),
    ]:
        assert words in first_line(kind, function, bad)
    assert "must be a" in first_line(TypeError, doubling(trust_input=True), X.astype("float32"))
    np.testing.assert_array_equal(function(on_device(X.astype("int32"))), 2 * X)


def test_outputs_on_the_device_share_nothing():
    x, w = pt.matrix(), po.shared(X)
    function = compiled([x], [x, x.T, w, w + x, w + x, x.shape], LEAVING, updates={w: w + x})
    first = function(given := on_device(X))
    pointers = [a.__cuda_array_interface__["data"][0] for a in (given, *first, *function(given))]
    assert len(set(pointers)) == 13
    np.testing.assert_equal([a.get() for a in first], [X, X.T, X, 2 * X, 2 * X, [3, 4]])
    assert first[1].__cuda_array_interface__["stream"] == 1
    assert type(pickle.loads(pickle.dumps(first[1]))) is np.ndarray


def test_numpy_outputs_are_the_callers_own():
    x, n = pt.matrix(), pt.lscalar()
    function, count = compiled([x, n], [x, x.shape, n + 1]), np.array(1)
    for result in function(value := X.copy(), count):
        result[...] = -1
    count[...] = 5
    np.testing.assert_equal(function(value, count), [X, [3, 4], 6])


@pytest.mark.parametrize("make", [po.shared, pytensor.shared])
@pytest.mark.slow
def test_cuda_numba_and_c_functions_update_one_variable_in_turn(make):
    w = make(X)
    expected, modes = X.copy(), [STRICT, "NUMBA", "CVM", "C", QUICK]
    scale = [compiled([], [], mode, updates={w: w * 2 + 1}) for mode in modes]
    descend = [compiled([], [], mode, updates=po.optim.sgd([X], [w], 1.0)) for mode in modes]
    replace = [compiled([x := pt.matrix()], [], mode, updates={w: -x}) for mode in modes]
    read = [compiled([], [w + 0.5, w.shape[0]], mode) for mode in modes]
    rng = np.random.default_rng(0)
    for _ in range(300):
        i = rng.choice([0, 0, 0, 0, 1, 2, 3, 4])
        match rng.integers(7):
            case 0:
                scale[i](), np.add(expected * 2, 1, out=expected)
            case 1 | 2:
                descend[i](), np.subtract(expected, X, out=expected)
            case 3:
                replace[i](expected := rng.random(X.shape))
                expected = -expected
            case 4:
                np.testing.assert_array_equal(read[i]()[0], expected + 0.5)
            case 5:
                np.testing.assert_array_equal(w.get_value(), expected)
            case 6 if i:
                w.get_value(borrow=True)[0] += 1
                expected[0] += 1
            case 6:
                w.set_value(expected := rng.random(X.shape))
    np.testing.assert_array_equal(w.get_value(), expected)


@simulated
def test_reading_a_value_leaves_it_on_the_device():
    w = po.shared(X)
    step = compiled([], [], updates={w: w[1:] + 1})
    step()
    with gpu.driver_log() as log:
        assert w.get_value().shape == w.get_value().shape == (2, 4)
        step()
    assert log["transfers"] == [-64] and w.get_value().tolist() == [[10, 11, 12, 13]]


def test_an_optimiser_keeps_old_values_that_are_still_needed():
    w, other, zero = po.shared(np.eye(2)), po.shared(np.eye(2) * 5), po.shared(np.ones(1))
    updates = po.optim.sgd([other.T, w], [w, other], 1.0, momentum=0.5)
    step = compiled([], [w.T, updates[w] - w], updates=updates)
    np.testing.assert_equal(step(), [np.eye(2), -5 * np.eye(2)])
    np.testing.assert_equal([w.get_value(), other.get_value()], [-4 * np.eye(2), 4 * np.eye(2)])
    # A constant that a function keeps on the device must not become the variable's memory.
    reset = compiled([x := pt.vector()], [], updates={zero: pt.zeros_like(x)})
    descend = compiled([], [], updates=po.optim.sgd([np.ones(1)], [zero], 1.0))
    for _ in range(2):
        reset([7]), descend()
        assert zero.get_value() == -1


def test_shared_checks_its_arguments():
    assert po.shared(1.5, "a").dtype == "float64" and po.shared(X, shape=(3, None)).type.shape == (
        3,
        None,
    )
    assert "agree" in first_line(ValueError, lambda: po.shared(X, shape=(4, None)))
    assert "numbers" in first_line(TypeError, po.shared, pt.vector())
    assert "dimensions" in first_line(TypeError, po.shared(X).set_value, X[0])
    assert "cudnn" in first_line(ValueError, lambda: po.cuda.mode(cudnn="yes"))
    assert "device" in first_line(ValueError, lambda: po.cuda.mode(device=-1))


def test_pickles_open_without_a_gpu(tmp_path):
    w = po.shared(X, "w")
    updates = po.optim.adam([X], [w], 1.0)
    step = compiled([], w.sum(), updates=updates)
    step()
    (tmp_path / "stored").write_bytes(pickle.dumps((list(updates), step)))
    twin, (twin_step, twin_w) = copy.deepcopy(w), pickle.loads(pickle.dumps((step, w)))
    assert step() == twin_step() == pytest.approx(55) and twin.get_value().sum() == pytest.approx(
        55
    )
    np.testing.assert_array_equal(twin_w.get_value(), w.get_value())
    source = f"""
        import pickle, sys
        (w, *_, count), step = pickle.load(open({str(tmp_path / "stored")!r}, "rb"))
        print(round(w.get_value().sum()), count.get_value(), "pycuda" in sys.modules)
        try:
            step()
        except RuntimeError as error:
            print(error)
    """
    (tmp_path / "libcuda.so.1").touch()
    assert script(source, LD_LIBRARY_PATH=str(tmp_path)).startswith("55 1 False\nno NVIDIA driver")


def test_copies_threads_and_the_default_mode(monkeypatch):
    monkeypatch.setattr(_device.gpu(), "pooled", True)
    with pytensor.config.change_flags(mode=po.cuda.mode()):
        function = pytensor.function([x := pt.matrix()], po.softmax(x) @ x.T)
    expected, results = function(X), []

    def work(own):
        results.extend(own(X) for _ in range(20))

    threads = [threading.Thread(target=work, args=[function.copy()]) for _ in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    np.testing.assert_array_equal(results, [expected] * 60)


def test_arrays_are_dropped_anywhere_and_last_until_exit():
    source = """
        import atexit, threading, numpy as np, pytensor, pytensor_ops as po
        w = po.shared(np.zeros(2))
        atexit.register(lambda: print(w.get_value().sum()))
        mode = po.cuda.mode(device_outputs=True)
        step = pytensor.function([], w * 2, updates={w: w + 1}, mode=mode)
        outputs = [step(), step()]
        po.release_memory()
        outputs.pop()
        po.release_memory()
        threading.Thread(target=outputs.pop).start()
    """
    assert script(source) == "4.0\n"


@simulated
def test_two_devices_and_ctrl_c():
    source = """
        import signal, numpy as np, pytensor, pytensor.tensor as pt, pytensor_ops as po
        x, w = pt.vector(), po.shared(np.zeros(2))
        modes = [po.cuda.mode(device=i, device_outputs=True) for i in range(3)]
        steps = [pytensor.function([x], po.softmax(w), updates={w: w + x}, mode=m) for m in modes]
        outputs = [step([1, 1]) for step in steps[:2] * 2]
        print(*w.get_value(), *outputs[1].get())
        for call in (lambda: steps[0](outputs[1]), lambda: steps[2]([1, 1])):
            try:
                call()
            except (ValueError, RuntimeError) as error:
                print(error)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for i in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001 + i * 0.00001)
                while True:
                    steps[0]([0, 0])
            except KeyboardInterrupt:
                pass
        print(*steps[0]([0, 0]).get())
    """
    assert script(source, CUDA_SIM_DEVICES="2").splitlines() == [
        "4.0 4.0 0.5 0.5",
        "the function runs on device 0, but an input is on device 1",
        "there is no device 2: the driver lists 2",
        "0.5 0.5",
    ]
