"""PyMC models in which a convolution is a small part, so that our rewrites can only cost."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.tensor.signal import convolve1d, convolve2d

RNG = np.random.default_rng(0)


def adstock(weeks: int, channels: int = 4, lags: int = 8) -> Any:
    """The sales from each channel's spending, whose effect decays over the following weeks."""
    spending = np.pad(RNG.random((channels, weeks)), [(0, 0), (lags - 1, 0)])
    decay = pm.Beta("decay", 2, 2, shape=channels)[:, None] ** np.arange(lags)
    carried = convolve1d(spending, decay, mode="valid")
    return pm.HalfNormal("effect", shape=channels) @ pt.tanh(carried)


def media_mix() -> None:
    pm.Normal("sales", adstock(156), pm.HalfNormal("noise"), observed=RNG.normal(size=156))


def with_gaussian_process() -> None:
    weeks = np.arange(400.0)[:, None]
    covariance = pm.gp.cov.Matern52(1, pm.Gamma("length", 4, 0.2))(weeks)
    covariance += pm.HalfNormal("noise") ** 2 * np.eye(400)
    pm.MvNormal("sales", adstock(400), covariance, observed=RNG.normal(size=400))


def with_many_predictors() -> None:
    mean = adstock(2000) + RNG.normal(size=(2000, 500)) @ pm.Normal("slopes", shape=500)
    pm.Normal("sales", mean, pm.HalfNormal("noise"), observed=RNG.normal(size=2000))


def renewal(sizes_known: bool = True) -> None:
    """An epidemic, whose new cases come from those of the last 14 days."""
    days = np.arange(14.0) if sizes_known else pm.Data("days", np.arange(14.0))
    infectivity = pt.special.softmax(-days / pm.Gamma("interval", 10, 2))

    def step(rate: Any, recent: Any, infectivity: Any) -> Any:
        new = rate * convolve1d(recent, infectivity, mode="valid")
        return recent[:-1].set(recent[1:])[-1:].set(new)

    rates = pt.exp(pm.Normal("growth", 0, 0.1, shape=100))
    history = pytensor.scan(step, rates, pt.ones_like(days), infectivity, return_updates=False)
    pm.Poisson("cases", history[:, -1], observed=RNG.poisson(2, 100))


def reporting_delay() -> None:
    delay = pm.Dirichlet("delay", np.ones(10))
    cases = pt.exp(pm.Normal("steps", 0, 0.1, shape=60).cumsum())
    pm.Poisson("reports", convolve1d(cases, delay)[:60], observed=RNG.poisson(2, 60))


def smooth_field() -> None:
    """A low-rank image, under a small blur."""
    field = pm.Normal("left", shape=(24, 3)) @ pm.Normal("right", shape=(3, 24))
    blurred = convolve2d(field, np.full((3, 3), 1 / 9), mode="valid")
    pm.Normal("seen", blurred, observed=RNG.normal(size=(22, 22)))


MODELS: dict[str, Callable[[], None]] = {
    "adstock of 4 channels over 156 weeks": media_mix,
    "adstock and a Gaussian process of 400 points": with_gaussian_process,
    "adstock and 2000x500 predictors": with_many_predictors,
    "renewal equation, 14 by 14 in `scan`": renewal,
    "the same with sizes from `pm.Data`": lambda: renewal(sizes_known=False),
    "reporting delay, 60 by 10": reporting_delay,
    "3x3 blur of a low-rank 24x24 field": smooth_field,
}
