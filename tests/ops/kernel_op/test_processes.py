"""A user's Op in other processes: its cache, its pickles, and a machine with no compiler."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import script

pytestmark = pytest.mark.slow

CELL = """
    import numpy as np, pytensor, pytensor.tensor as pt, pytensor_ops as po

    class Cube(po.KernelOp):
        scale: float = 2
        signature = "x() -> y()"
        body = "y() = scale * x() * x() * x();"

        def gradients(self, inputs, upstream):
            return [3 * self.scale * inputs[0] ** 2 * upstream]

    x = pt.vector()
"""
RUN = CELL + "\n    print(Cube()(x).eval({x: [2.0]}, mode=pytensor.Mode('py', None)).item())"


def test_the_cache(tmp_path):
    own = {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"}
    error = script(RUN, status=1, CXX="no-such-compiler", **own)
    assert "needs a C++ compiler" in error and "apt install g++" in error
    # Several processes compile it at once.
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: script(RUN, **own), range(3))) == ["16.0\n"] * 3
    [stored] = (tmp_path / "pytensor_ops_bodies").iterdir()
    assert script(RUN, CXX="no-such-compiler", **own) == "16.0\n"
    stored.write_bytes(stored.read_bytes()[:-100])
    assert script(RUN, **own) == "16.0\n"


@pytest.mark.parametrize("mode", ["NUMBA", "CVM"])
def test_a_class_travels_by_value(tmp_path, mode):
    dump = f"""
    import cloudpickle
    y = Cube(3)(x)
    function = pytensor.function([x], y, mode={mode!r})
    function([1.0])
    cloudpickle.dump((function, x, y), open({str(tmp_path / "stored")!r}, "wb"))
    """
    load = f"""
    import pickle, pytensor
    function, x, y = pickle.load(open({str(tmp_path / "stored")!r}, "rb"))
    slope = pytensor.grad(y.sum(), x).eval({{x: [2.0]}}, mode=pytensor.Mode("py", None))
    print(function([2.0]).item(), slope.item())
    """
    script(CELL + dump)
    assert script(load) == "24.0 36.0\n"


def test_ctrl_c_ends_a_long_call():
    source = """
    import signal

    class Slow(po.KernelOp):
        signature = "x() -> y()"
        body = "y() = x(); for (int i = 0; i < 1000000; ++i) y() = cos(y());"

    function = pytensor.function([x], Slow()(x), mode=pytensor.Mode("py", None))
    function(np.ones(1))
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        function(np.ones(10**7))
    except KeyboardInterrupt:
        print("stopped")
    """
    assert script(CELL + source) == "stopped\n"
