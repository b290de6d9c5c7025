"""PyMC itself. Its releases for PyTensor 3 need Python 3.12, and conftest.py knows that."""

import pytest

from tests.support.processes import python, script


@pytest.mark.parametrize(
    "method", ["fork and predictive", "spawn", "nutpie", "numpyro", "advi", "find_MAP", "native"]
)
def test_known_parameters_are_recovered(method):
    assert python("-m", "tests.support.pymc_models", method).split()[-1] == "recovered"


def test_densities_have_kernels_in_the_native_mode():
    source = """
        import numpy as np, pymc as pm, pytensor, pytensor_ops as po
        with pm.Model() as model:
            shares, k = pm.Dirichlet("shares", np.ones(3)), pm.Gamma("k", 2, 1)
            t = pm.TruncatedNormal("t", 0, k, lower=0)
            pm.NegativeBinomial("counts", mu=t + 1, alpha=k, observed=[1, 2, 5])
            pm.Mixture("mixed", shares, pm.Normal.dist([0, 1, 2]), observed=[0.1, 0.4])
            pm.Beta("share", k, t + 1, observed=[0.3])
            pm.VonMises("angle", 0, k, observed=[0.2])
            pm.SkewNormal("skewed", alpha=k, observed=[1.0])
        graph = model.value_vars, [model.logp(), model.dlogp()]
        modes = po.native.mode(strict=True), pytensor.Mode("py", "fast_compile")
        ours, theirs = (pytensor.function(*graph, mode=m)([0.1, 0.2], 0.3, 0.4) for m in modes)
        print(np.abs(np.hstack(ours) / np.hstack(theirs) - 1).max())
    """
    # Or else PyMC would compile small graphs of its own, which takes long.
    assert float(script(source, PYTENSOR_FLAGS="linker=py,cxx=")) < 1e-9
