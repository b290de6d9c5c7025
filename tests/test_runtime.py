"""Threads, fork, memory, settings and Numba's cache."""

import multiprocessing
import platform
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from textwrap import dedent

import numpy as np
import pytensor
import pytest
from threadpoolctl import threadpool_limits

import pytensor_ops as po
from pytensor_ops._native import library
from tests.support.backends import PERFORM, Backend, symbols
from tests.support.families import LARGE
from tests.support.processes import ROOT, python, script


def large_pass(backend, name):
    build, *shapes = LARGE[name]
    rng = np.random.default_rng(0)
    values = [rng.uniform(0.1, 1, shape).astype("float32") for shape in shapes]
    upstream = rng.standard_normal(build(*values).type.shape, dtype="float32")
    return partial(backend.compile_pass(build, values), *values, upstream)


def bits(results):
    return [result.tobytes() for result in results]


@pytest.mark.parametrize("name", LARGE)
def test_same_bits_on_any_number_of_threads(name):
    run, seen = large_pass(PERFORM, name), []
    for threads in (1, 2, 3, 16):
        with threadpool_limits(threads, user_api="openmp"):
            info = po.runtime_info()
            assert info["threads"] == (threads if info["openmp"] else 1)
            seen.append([bits(results) for results in PERFORM.calls(run)])
    assert seen[1:] == seen[:-1]


@pytest.mark.filterwarnings("ignore:os.fork.. was called:RuntimeWarning")  # By JAX, unused here.
@pytest.mark.filterwarnings("ignore:This process.*is multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("mode", ["numba", "c"])
def test_fork_after_a_threaded_call(mode):
    run = large_pass(Backend(mode), "conv")
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with threadpool_limits(2, user_api="openmp"):
        expected = bits(run())
        child = context.Process(target=lambda: sender.send((bits(run()), po.runtime_info())))
        child.start()
        try:
            assert receiver.poll(60), "the child hangs"
            results, info = receiver.recv()
        finally:
            child.kill()
            child.join()
        assert results == expected == bits(run())
        assert info["threads"] == 1


def test_separate_functions_on_several_python_threads(linker):
    runs = [large_pass(linker, name) for name in ("depthwise", "depthwise", "lrn")]
    expected = [bits(run()) for run in runs]
    with ThreadPoolExecutor(len(runs)) as pool:
        results = list(pool.map(lambda run: [bits(run()) for _ in range(5)], runs))
    assert results == [[one] * 5 for one in expected]


def test_freed_outputs_are_reused_and_can_be_released():
    inputs = symbols([x := np.ones((4, 8, 4096))])
    function = Backend("numba").function(inputs, po.lrn(*inputs))
    po.release_memory()
    addresses = {function(x).ctypes.data for _ in range(20)}
    assert len(addresses) == 1
    assert x.nbytes <= po.release_memory() < 2 * x.nbytes


def test_smaller_outputs_share_a_freed_block_and_give_it_back(rng):
    [x] = symbols([large := rng.standard_normal((16, 8, 4096))])
    function = Backend("numba").function([x], po.relu(x))
    po.release_memory()
    start = function(large).ctypes.data
    for order in ([0, 1, 2], [2, 0, 1], [1, 2, 0]):
        parts = {i: function(large[4 * i : 4 * i + 4]) for i in range(3)}
        for i in order:
            assert start <= parts[i].ctypes.data < start + large.nbytes
            assert (parts.pop(i) == large[4 * i : 4 * i + 4].clip(0)).all()
        assert function(large).ctypes.data == start
    assert po.release_memory() == large.nbytes


def test_report_and_settings():
    slowest = library.available_isas()[-1]
    output = python("-m", "pytensor_ops", PYTENSOR_OPS_ISA=slowest, OMP_NUM_THREADS="3")
    report = {k: v.strip() for k, v in (line.split(":", 1) for line in output.splitlines())}
    assert report["pytensor_ops"] == po.__version__
    assert report["pytensor"] == pytensor.__version__
    assert report["python"] == platform.python_version()
    assert report["isa"] == slowest
    assert report["threads"] == ("3" if report["openmp"] == "True" else "1")


@pytest.mark.parametrize(
    ("name", "value"), [("PYTENSOR_OPS_ISA", "mmx"), ("PYTENSOR_OPS_POOL_MB", "1G")]
)
def test_bad_setting(name, value):
    error = script("import pytensor_ops", status=1, **{name: value}).splitlines()[-1]
    assert error.startswith(f"ValueError: {name} must be") and error.endswith(f"got {value!r}")


def test_the_pool_can_be_turned_off():
    source = """
        import numpy as np, pytensor.tensor as pt, pytensor_ops as po
        x = pt.tensor3()
        po.lrn(x).eval({x: np.ones((4, 8, 4096))})
        print(po.release_memory())
    """
    assert script(source, PYTENSOR_OPS_POOL_MB="0") == "0\n"


def test_each_instruction_set_has_kernels_of_its_own():
    # They sum in different orders, so equal bits would mean that switching does nothing.
    results = {tuple(bits(results)) for results in PERFORM.calls(large_pass(PERFORM, "conv"))}
    assert len(results) == len(library.available_isas())


@pytest.mark.parametrize("first", ["pass", "import pytensor.link.numba.dispatch"])
@pytest.mark.slow
def test_numba_cache_is_used_in_either_import_order(tmp_path, first):
    source = f"""
        import sys, warnings
        {first}
        had_numba = "numba" in sys.modules
        import numpy as np, pytensor, pytensor.tensor as pt, pytensor_ops as po
        assert ("numba" in sys.modules) == had_numba
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "PyTensor could not link to a BLAS")
        x = pt.tensor3()
        f = pytensor.function([x], po.max_pool1d(po.lrn(x, 1, alpha=1, beta=1), 2))
        print(f(np.array([[[1.0, 2.0]]])).item(), len(f.vm.jit_fn.stats.cache_hits))
        try:
            f(np.ones((1, 1, 1)))
        except ValueError as error:
            print(str(error)[:31])
    """
    runs = [script(source, PYTENSOR_FLAGS=f"base_compiledir={tmp_path}") for _ in range(2)]
    assert runs == [f"0.5 {hits}\nmax_pool1d: the kernel must fit\n" for hits in (0, 1)]


def test_a_spawned_worker_keeps_the_limit_that_it_set_before_importing_us(tmp_path):
    (tmp_path / "chain.py").write_text(
        dedent("""
        import multiprocessing, os
        import numpy, threadpoolctl

        def chain():
            with threadpoolctl.threadpool_limits(1):
                import pytensor_ops as po
                [openmp] = threadpoolctl.ThreadpoolController().select(user_api="openmp").info()
                ours = po.runtime_info()["threads"]
                with threadpoolctl.threadpool_limits(openmp["num_threads"] + 1):
                    raised = po.runtime_info()["threads"] - openmp["num_threads"]
                return ours, openmp["num_threads"] == len(os.sched_getaffinity(0)), raised

        if __name__ == "__main__":
            os.environ.pop("OMP_NUM_THREADS", None)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(chain))
        """)
    )
    assert python(tmp_path / "chain.py", PYTHONPATH=str(ROOT)).strip() == "(1, True, 1)"


def test_threads_that_call_at_once_share_the_cores():
    output = script(
        """
        import os, threading
        import numpy as np, pytensor, pytensor.tensor as pt, pytensor_ops as po

        x, data = pt.matrix(), np.ones((300, 3000))
        functions = [pytensor.function([x], po.lrn(x), mode="FAST_COMPILE") for _ in range(4)]
        together, counts = threading.Barrier(4), []
        before = len(os.listdir("/proc/self/task"))

        def work(function):
            for _ in range(30):
                together.wait()
                function(data)
                counts.append(len(os.listdir("/proc/self/task")) - before)
            together.wait()

        threads = [threading.Thread(target=work, args=[f]) for f in functions]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(min(counts[40:]))
        """,
        OMP_NUM_THREADS="8",
    )
    assert 4 <= int(output) <= 8  # Four whole teams would be 32.


@pytest.mark.parametrize("first", ["", "import pytensor.link.jax.dispatch"])
@pytest.mark.slow
def test_importing_loads_no_framework_and_works_in_either_order(first):
    output = script(f"""
        import sys
        import pytensor.tensor as pt
        {first}
        before = set(sys.modules)
        import pytensor_ops as po
        heavy = {{"jax", "torch", "pymc", "pytensor_ml", "pycuda", "numba", "dask"}}
        print(heavy & (set(sys.modules) - before) or "none")
        x = pt.tensor3()
        print(po.max_pool1d(x, 2).eval({{x: [[[1.0, 2.0]]]}}, mode="JAX").item())
    """)
    assert output.split() == ["none", "2.0"]
