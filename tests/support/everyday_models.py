"""Everyday PyMC models that need no factorisation, on very little data.

`python -m tests.support.everyday_models NAME` runs `densities` or `inference` in the "CUDA" mode.
"""

import sys
import warnings

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

import pytensor_ops as po
from pytensor_ops.cuda._generated import GeneratedKernel
from tests.support import gpu

RNG = np.random.default_rng(0)
# More than the 64 elements up to which the host would compute with constants.
ROWS = 70
X, Y = RNG.normal(size=(ROWS, 2)), RNG.normal(size=ROWS)
LABELS, COUNTS = RNG.integers(3, size=ROWS), RNG.poisson(3, ROWS)


def linear():
    return X @ pm.Normal("slopes", shape=2)


def hierarchical():
    means = pm.Normal("means", pm.Normal("centre"), pm.HalfNormal("spread"), shape=3)
    pm.Normal("y", means[LABELS], observed=Y)


def negative_binomial():
    pm.NegativeBinomial("y", pt.exp(linear()), pm.Exponential("alpha", 1), observed=COUNTS)


def student_t():
    pm.StudentT("y", pm.Gamma("nu", 2, 0.1), mu=linear(), observed=Y)


def cutpoints():
    return pm.Normal("cuts", [-1, 1], transform=pm.distributions.transforms.ordered)


def ordered_logistic():
    pm.OrderedLogistic("y", linear(), cutpoints(), observed=LABELS, compute_p=False)


def ordered_probit():
    pm.OrderedProbit("y", linear(), cutpoints(), observed=LABELS, compute_p=False)


def mixture():
    weights = pm.Dirichlet("weights", np.ones(2))
    pm.NormalMixture("y", weights, pm.Normal("means", shape=2), observed=Y)


def dirichlet():
    shares = pm.Dirichlet("shares", pm.Exponential("concentration", 1) * np.ones(3))
    pm.Multinomial("y", 9, shares, observed=[[2, 3, 4], [0, 8, 1]])


def hsgp():
    covariance = pm.gp.cov.Matern52(1, pm.InverseGamma("length", 3, 2))
    curve = pm.gp.HSGP(m=[4], c=1.5, cov_func=covariance).prior("curve", X[:, :1])
    pm.Normal("y", curve, observed=Y)


def random_walk():
    start, scale = pm.Normal.dist(), pm.HalfNormal("scale")
    walk = pm.GaussianRandomWalk("walk", sigma=scale, init_dist=start, shape=ROWS)
    pm.Normal("y", walk + pm.Normal("steps", shape=ROWS).cumsum(), observed=Y)


def censored():
    pm.Censored("y", pm.Normal.dist(linear()), -1, 1, observed=np.clip(Y, -1, 1))


def autoregressive():
    rho, start = pm.Normal("rho", shape=3), pm.Normal.dist(shape=2)
    pm.AR("y", rho, pm.HalfNormal("noise"), constant=True, init_dist=start, observed=Y)


def softmax():
    scores = X @ pm.Normal("weights", shape=(2, 3))
    pm.Categorical("y", pt.special.softmax(scores, axis=-1), observed=LABELS)


MODELS = [
    *(hierarchical, negative_binomial, student_t, ordered_logistic, ordered_probit, mixture),
    *(dirichlet, hsgp, random_walk, censored, autoregressive, softmax),
]


def densities():
    """Prints each model's name once its log-density and gradient have matched the CPU's."""
    for build in MODELS:
        with pm.Model() as model:
            build()
        shapes = model.eval_rv_shapes()
        point = [0.3 * RNG.normal(size=shapes[v.name]) for v in model.value_vars]
        graph = model.value_vars, [model.logp(), model.dlogp()]
        modes = po.cuda.mode(strict=True), pytensor.Mode("py", "fast_compile")
        ours, theirs = (np.hstack(pm.compile(*graph, mode=mode)(*point)) for mode in modes)
        assert np.isfinite(theirs).all(), build.__name__
        np.testing.assert_allclose(ours, theirs, 1e-11, 1e-12, err_msg=build.__name__)
        print(build.__name__)


def inference():
    """The posterior of a normal's mean is known: here its deviation is 0.12."""
    warnings.filterwarnings("error", "the CUDA mode runs these Ops")
    quiet = {"backend": "CUDA", "random_seed": 1, "progressbar": False}
    brief = {"draws": 40, "tune": 40, "compute_convergence_checks": False}
    chains = {"chains": 2, "cores": 2, "mp_ctx": "spawn"}
    with pm.Model():
        pm.Normal("y", pm.Normal("mean", 0, 100), observed=Y + 3)
        with gpu.watching(GeneratedKernel, "launch") as sampling:
            trace = pm.sample(nuts_sampler="pymc", **chains, **brief, **quiet)
        with gpu.watching(GeneratedKernel, "launch") as fitting:
            fit = pm.fit(200, obj_optimizer=pm.adam(learning_rate=0.1), **quiet)
    assert sampling.called and fitting.called
    for draws in trace.posterior["mean"].values:
        assert abs(draws.mean() - Y.mean() - 3) < 0.1 and 0.06 < draws.std() < 0.24
    assert abs(fit.mean.eval()[0] - Y.mean() - 3) < 0.2
    print("recovered")


if __name__ == "__main__":
    {"densities": densities, "inference": inference}[sys.argv[1]]()
