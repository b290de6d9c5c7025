"""Starting CUDA, failing to, and cleaning up."""

import ctypes
import gc
import logging
import os
import re
from unittest.mock import Mock

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_ops as po
from pytensor_ops._native import call, disk_cache
from pytensor_ops._native.library import core
from pytensor_ops.cuda import _device, _kernels, _nvrtc
from tests.support import gpu
from tests.support.backends import CUDA, Backend, symbols
from tests.support.processes import python, script

pytestmark = pytest.mark.cuda
simulated = pytest.mark.simulator
each_linker = pytest.mark.parametrize("mode", ["cuda", "cuda-numba", "cuda-c"])

X = np.ones((2, 3, 50))
# `attempt()` prints a call's result or its error.
START = """
import os, sys, numpy as np, pytensor, pytensor.tensor as pt, pytensor_ops as po
from pytensor.compile.mode import Mode
x = pt.tensor3()
def compiled(mode):
    return pytensor.function([x], po.lrn(x, 1, alpha=1, beta=1), mode=mode)
on_gpu = compiled(Mode("py", None).including("cuda_ops"))
def attempt(function=on_gpu):
    try:
        print(function(np.ones((1, 1, 1))).item(), flush=True)
    except RuntimeError as error:
        print(str(error).splitlines()[0], flush=True)
"""


def run(source, **environment):
    return script(START + source, **environment).splitlines()


def lrn_function(mode):
    return Backend(mode).function(inputs := symbols([X]), po.lrn(*inputs))


@simulated
@pytest.mark.parametrize(
    ("prepare", "environment", "message"),
    [
        ("", {"LD_LIBRARY_PATH": "broken"}, "no NVIDIA driver was found .* Install one"),
        ("", {"CUDA_SIM_DEVICES": "0"}, "offers no device .* CUDA_VISIBLE_DEVICES"),
        ("sys.modules['pycuda'] = None", {}, "PyCUDA cannot be imported .*cuda.build_pycuda"),
        ("sys.modules['cuda.pathfinder'] = None", {}, r"NVRTC was not found .*\[cuda13\]"),
        ("", {"CUDA_SIM_ARCHITECTURE": "61"}, r"6.1\) is too old: .* Compile for the CPU"),
        ("", {"CUDA_SIM_ARCHITECTURE": "70"}, r"7.0\) is too old: .* 7.5 is needed.*\[cuda12\]"),
        ("", {"CUDA_SIM_ARCHITECTURE": "250"}, "NVRTC does not know .* Upgrade"),
        ("", {"CUDA_SIM_DRIVER": "12040"}, "NVRTC 13 is newer than the driver.* Update"),
    ],
)
def test_unusable_cuda_names_cause_and_cure(prepare, environment, message, tmp_path):
    if "LD_LIBRARY_PATH" in environment:  # Hides a real driver too.
        (tmp_path / "libcuda.so.1").touch()
        environment = {"LD_LIBRARY_PATH": str(tmp_path)}
    report = "import runpy; runpy.run_module('pytensor_ops', run_name='__main__')"
    source = f"{prepare}\nattempt(); attempt(); attempt(compiled(Mode('py', None)))\n{report}"
    first, second, on_cpu, *_, reported = run(source, **environment)
    assert re.match(f"lrn: .*{message}", first) and second == first
    assert on_cpu == "0.5"
    assert reported.split(None, 1) == ["cuda:", first.replace("lrn:", "not usable:")]


def test_the_report_lists_the_devices():
    report = dict(re.findall(r"(.+?): +(.*)", python("-m", "pytensor_ops")))
    assert report["gpu 0"].startswith(po.cuda.devices()[0].name) and report["cuda"] == "usable"


def test_nothing_of_cuda_loads_before_it_is_used():
    source = "print('libcuda' in open('/proc/self/maps').read(), 'pycuda' in sys.modules)\n"
    assert run(f"po.runtime_info(); po.release_memory()\n{source}attempt()\n{source}") == [
        "False False",
        "0.5",
        "True True",
    ]


FORK = "\nif os.fork() == 0: attempt(); os._exit(0)\nos.wait()\n"


@pytest.mark.parametrize(
    "start", ["po.cuda.devices()", "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"]
)
def test_a_forked_child_works_only_if_the_parent_had_not_started_cuda(start):
    early, late, parent, latest = run(f"{FORK}{start}{FORK}attempt(){FORK}")
    assert early == parent == "0.5"
    assert "'spawn'" in late and "'spawn'" in latest


@pytest.mark.slow
def test_a_function_from_numbas_cache_finds_the_gpu(tmp_path):
    source = """
f = compiled(pytensor.compile.mode.get_mode("NUMBA").including("cuda_ops"))
attempt(f)
print(len(f.vm.jit_fn.stats.cache_hits))"""
    runs = [run(source, PYTENSOR_FLAGS=f"base_compiledir={tmp_path}") for _ in range(2)]
    assert runs == [["0.5", "0"], ["0.5", "1"]]


def test_first_use_from_a_thread_beside_a_users_own_context():
    source = """
import threading
thread = threading.Thread(target=attempt); thread.start(); thread.join()
import pycuda.driver as driver
own = driver.Device(0).retain_primary_context(); own.push()
attempt()
print(driver.Context.get_current() == own); own.pop()"""
    assert run(source) == ["0.5", "0.5", "True"]


def test_a_thread_that_python_did_not_start():
    # As a sampler written in Rust calls Numba's code.
    y, node = np.empty_like(X), lrn_function("cuda").maker.fgraph.outputs[0].owner
    operand = call.Operand("float64", X.shape, X)
    described = call.validated(node.op.spec(node.inputs), [operand], node.op.results(node.inputs))
    described.outputs[0].data = y.ctypes.data
    libc, thread, status = ctypes.CDLL(None), ctypes.c_ulong(), ctypes.c_long()
    libc.pthread_create(ctypes.byref(thread), None, core.po_run_cuda, ctypes.byref(described))
    libc.pthread_join(thread, ctypes.byref(status))
    assert ctypes.c_int(status.value).value == 0
    np.testing.assert_allclose(y, lrn_function("perform")(X))


def test_ctrl_c_ends_a_loop_and_leaves_cuda_usable():
    source = """
import signal
attempt()
signal.signal(signal.SIGALRM, signal.default_int_handler)
for i in range(20):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001 + i * 0.0007)
        while True:
            on_gpu(np.ones((9, 9, 999 if i % 2 else 1)))
    except KeyboardInterrupt:
        pass
import pycuda.driver as driver
print(driver.Context.get_current())
attempt()"""
    assert run(source) == ["0.5", "None", "0.5"]


@pytest.fixture
def nothing_left_over():
    """Of other tests' functions and variables."""
    gc.collect()
    po.release_memory()


def assert_nothing_is_held():
    assert gpu.simulator.sim_bytes_in_use() == gpu.simulator.sim_context_depth() == 0


@simulated
@each_linker
def test_failures_leak_nothing_and_the_function_recovers(mode, monkeypatch, nothing_left_over):
    function = lrn_function(mode)
    expected = function(X)
    for setting, value, kind, message in [
        # Room for the input, but not for the output.
        ("MEMORY", X.nbytes + 8, MemoryError, "cannot allocate 2400 bytes on the GPU.* smaller"),
        ("REGISTERS", 256, RuntimeError, "cannot launch .*lrn_tiled.*OUT_OF_RESOURCES.* report"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(kind, match=f"^lrn: {message}"):
            patch.setenv(f"CUDA_SIM_{setting}", str(value))
            function(X)
        assert_nothing_is_held()
        np.testing.assert_array_equal(function(X), expected)

    def interrupted(self, size):
        raise KeyboardInterrupt

    monkeypatch.setattr(_device.Gpu, "allocate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        function(X)
    assert_nothing_is_held()


@pytest.mark.parametrize("pooled", [False, True])
def test_more_than_the_card_holds(pooled, monkeypatch):
    monkeypatch.setattr(_device.gpu(), "pooled", pooled)
    inputs = symbols(
        values := [np.broadcast_to(1.0, (1, 1, 2**44)), np.ones((1, 1)), np.full((1, 1), 1e-14)]
    )
    function = CUDA.function(inputs, po.attention_crop(*inputs, 1))
    with pytest.raises(MemoryError, match="on the GPU"):
        function(*values)
    assert function(*values[:2], np.ones((1, 1))).item() > 0.9
    po.release_memory()


@simulated
def test_a_steady_loop_allocates_nothing_from_the_driver(monkeypatch, nothing_left_over):
    monkeypatch.setattr(_device.gpu(), "pooled", True)
    function = lrn_function("cuda")
    expected, count = function(X), gpu.simulator.sim_allocation_count()
    for _ in range(5):
        function(0 * X)
        np.testing.assert_array_equal(function(X), expected)
    assert gpu.simulator.sim_allocation_count() == count
    held = gpu.simulator.sim_bytes_in_use()
    assert po.release_memory() >= held >= 2 * X.nbytes
    assert_nothing_is_held()


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Gets a small kernel's image, and the count of compilations, with a cache of its own."""
    [kernel] = [k for k in _kernels.all_kernels() if k.expression.endswith("crop_clear<float>")]
    real, compiled = _nvrtc.compile_kernel, []
    monkeypatch.setattr(disk_cache, "pytensor", Mock(**{"config.base_compiledir": tmp_path}))
    monkeypatch.setattr(_nvrtc, "compile_kernel", lambda *a: compiled.append(a) or real(*a))
    return lambda architecture=80: (_kernels.cubin(kernel, architecture).image, len(compiled))


def test_a_corrupt_cache_is_mended(cached, tmp_path, caplog):
    image, _ = cached()
    assert cached() == (image, 1)
    [path] = (tmp_path / "pytensor_ops_cuda").iterdir()
    good = path.read_bytes()
    for count, bad in enumerate([b"", good[:-9], good[:-1] + bytes([good[-1] ^ 1])], start=2):
        path.write_bytes(bad)
        assert cached() == cached() == (image, count)
    assert caplog.text.count("is corrupt") == 3
    assert cached(90)[0] != image


def test_an_unwritable_cache_warns_once(cached, tmp_path, caplog):
    (tmp_path / "pytensor_ops_cuda").touch()  # Permissions would not stop root.
    with caplog.at_level(logging.WARNING):
        (first, _), (second, count) = cached(), cached()
    assert first == second and count == 2
    assert caplog.text.count("cannot write") == 1 and os.listdir(tmp_path) == ["pytensor_ops_cuda"]


def test_the_c_code_holds_the_launch():
    [x] = symbols([X])
    node = CUDA.function([x], po.lrn(x)).maker.fgraph.outputs[0].owner
    code = node.op.c_code(node, "node", ["x"], ["y"], {"fail": "fail;"})
    assert re.findall(r"po_(infer|allocate_output|run_\w+)", code) == [
        "infer",
        "allocate_output",
        "run_cuda",
    ]
    assert str(node.op) in pytensor.dprint(node.outputs, file="str") and "cuda" in str(node.op)


@pytest.mark.simulator
def test_every_launch_goes_to_the_devices_stream(monkeypatch):
    x = pt.tensor3()
    function = pytensor.function([x], pt.exp(po.lrn(x)), mode="CUDA")
    monkeypatch.setattr(_device.gpu().native, "stream", 40)
    first = gpu.launch_count()
    function(X)
    launches = range(first, gpu.launch_count())
    assert list(map(gpu.simulator.sim_launch_stream, launches)) == [40, 40]
