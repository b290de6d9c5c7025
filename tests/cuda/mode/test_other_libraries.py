"""CuPy's, PyTorch's and JAX's own arrays, in and out. None of them runs on the simulator."""

import numpy as np
import pytensor.tensor as pt
import pytest

import pytensor_ops as po
from tests.cuda.mode.checks import compiled

pytestmark = [pytest.mark.cuda, pytest.mark.card]
X = np.arange(12.0).reshape(3, 4)
# So many additions on another stream that a call which did not wait would see only some.
ADDITIONS, LARGE = 200, (4096, 4096)


@pytest.fixture
def doubling():
    return compiled([x := pt.matrix()], 2 * x, po.cuda.mode(strict=True, device_outputs=True))


def address(array):
    return array.__cuda_array_interface__["data"][0]


def test_cupy(doubling):
    cupy = pytest.importorskip("cupy")
    result = doubling(cupy.asarray(X)[::-1, 1:].T)
    theirs = cupy.asarray(result)
    assert address(theirs) == address(cupy.from_dlpack(result)) == address(result)
    np.testing.assert_array_equal((theirs + 1).get(), 2 * X[::-1, 1:].T + 1)
    with cupy.cuda.Stream(non_blocking=True):
        pending = cupy.zeros(LARGE)
        for _ in range(ADDITIONS):
            pending += 1
        assert (doubling(pending).get() == 2 * ADDITIONS).all()


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_pytorch(doubling):
    torch = pytest.importorskip("torch")
    result = doubling(torch.tensor(X, device="cuda")[:, 1:].T)
    theirs = torch.as_tensor(result, device="cuda")
    assert address(theirs) == address(torch.from_dlpack(result)) == address(result)
    np.testing.assert_array_equal((theirs + 1).cpu().numpy(), 2 * X[:, 1:].T + 1)
    with torch.cuda.stream(torch.cuda.Stream()):
        pending = torch.zeros(LARGE, dtype=torch.float64, device="cuda")
        for _ in range(ADDITIONS):
            pending += 1
        assert (doubling(pending).get() == 2 * ADDITIONS).all()


def test_jax(doubling):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    with jax.enable_x64():
        result = doubling(jax.numpy.asarray(X) + 1)
        theirs = jax.dlpack.from_dlpack(result)
        assert theirs.unsafe_buffer_pointer() == address(result)
        np.testing.assert_array_equal(theirs + 1, 2 * X + 3)
