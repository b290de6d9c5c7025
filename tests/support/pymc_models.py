"""Models with known parameters, and each way to fit them.

Run `python -m tests.support.pymc_models METHOD`. It needs a process of its own, since forking is
unsafe once a test has imported JAX.
"""

import sys

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pytensor_ops as po
from tests.support import reference

NOISE = 0.05
TRUTH = {"taps": np.array([0.5, -1.0, 0.25, 0.75]), "where": np.array([10.5, 8.0]), "bend": 0.7}


class Bend(po.KernelOp):
    """In __main__, as a notebook's class would be."""

    signature = "x(n), bend() -> y(n)"
    body = "for (int64_t i = 0; i < n; ++i) y(i) = x(i) + bend() * x(i) * x(i);"

    def graph(self, inputs):
        x, bend = inputs
        return x + bend[..., None] * x * x


def blobs(count):
    """Smooth images, so that a crop's likelihood has one mode."""
    rows, columns = np.mgrid[:20, :20]
    heights = 1 + np.arange(count).reshape(-1, 1, 1, 1) / 4
    return heights * np.exp(-((rows - 10) ** 2 + (columns - 9) ** 2) / 40)


def expected(images):
    at = np.tile(TRUTH["where"], (len(images), 1))
    filtered, _ = reference.conv(speckle(len(images)), TRUTH["taps"].reshape(1, 1, 2, 2))
    return filtered, reference.attention_crop(images, at, np.full_like(at, 0.5), (5, 5))[0]


def speckle(count):
    return np.random.default_rng(count).standard_normal((count, 1, 6, 6))


def model():
    """A filter, a crop's location and a user's Op, which share nothing but one compilation."""
    rng = np.random.default_rng(0)
    filtered, patches = (y + NOISE * rng.standard_normal(y.shape) for y in expected(blobs(3)))
    with pm.Model() as made:
        signals, images = pm.Data("signals", speckle(3)), pm.Data("images", blobs(3))
        taps, where = pm.Normal("taps", shape=4), pm.Normal("where", 9.5, 2, shape=2)
        mean = po.conv2d(signals, taps.reshape((1, 1, 2, 2)))
        pm.Normal("filtered", mean, NOISE, observed=filtered, shape=mean.shape)
        at = pt.broadcast_to(where, (images.shape[0], 2))
        mean = po.attention_crop(images, at, pt.full_like(at, 0.5), 5)
        pm.Normal("patches", mean, NOISE, observed=patches, shape=mean.shape)
        x = np.linspace(-2, 2, 40).reshape(4, 10)
        bent = x + TRUTH["bend"] * x * x + NOISE * rng.standard_normal(x.shape)
        pm.Normal("bent", Bend()(x, pm.Normal("bend")), NOISE, observed=bent)
    return made


def check(estimate):
    np.testing.assert_allclose(estimate["taps"], TRUTH["taps"], atol=0.03)
    np.testing.assert_allclose(estimate["where"], TRUTH["where"], atol=0.2)
    np.testing.assert_allclose(estimate["bend"], TRUTH["bend"], atol=0.03)


def sample(**options):
    quiet = dict(progressbar=False, compute_convergence_checks=False)
    trace = pm.sample(150, tune=200, chains=2, cores=2, random_seed=1, **quiet, **options)
    for chain in range(2):
        check({name: trace.posterior[name].values[chain].mean(0) for name in TRUTH})
    assert all(trace.posterior[name].values.std(1).min() > 0 for name in TRUTH)
    return trace


def predictive():
    prior = pm.sample_prior_predictive(20, random_seed=1)
    taps = prior.prior["taps"].values[0]
    filtered = [reference.conv(speckle(3), w.reshape(1, 1, 2, 2))[0] for w in taps]
    np.testing.assert_allclose(prior.prior_predictive["filtered"][0], filtered, atol=6 * NOISE)
    trace = sample(nuts_sampler="pymc", mp_ctx="fork")
    pm.set_data({"signals": speckle(5), "images": blobs(5)})
    drawn = pm.sample_posterior_predictive(trace, random_seed=1, progressbar=False)
    for name, value in zip(["filtered", "patches"], expected(blobs(5)), strict=True):
        mean = drawn.posterior_predictive[name].values.mean((0, 1))
        np.testing.assert_allclose(mean, value, atol=0.08)


def advi(**options):
    rate = pm.adam(learning_rate=0.01)
    fit = pm.fit(2500, "advi", obj_optimizer=rate, random_seed=1, progressbar=False, **options)
    drawn = fit.sample(2000, random_seed=1).posterior
    check({name: drawn[name].values.mean((0, 1)) for name in TRUTH})


def native():
    sample(nuts_sampler="pymc", mp_ctx="fork", backend="NATIVE")
    advi(backend="NATIVE")
    assert "pytensor_ops.native._call" in sys.modules


METHODS = {
    "native": native,
    "fork and predictive": predictive,
    "spawn": lambda: sample(nuts_sampler="pymc", mp_ctx="spawn"),
    "nutpie": lambda: sample(nuts_sampler="nutpie"),
    "numpyro": lambda: sample(nuts_sampler="numpyro"),
    "advi": advi,
    "find_MAP": lambda: check(pm.find_MAP(progressbar=False)),
}

if __name__ == "__main__":
    # Work for several threads first, which a forked chain must survive.
    po.lrn(np.ones((8, 8, 99, 99))).eval(mode="FAST_COMPILE")
    with model():
        METHODS[sys.argv[1]]()
    print("recovered")
