"""Training steps that are written with pytensor-ml's layers, losses and optimiser alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from pytensor_ml import activations, layers, loss, optim
from pytensor_ml.model import Model

Problem = tuple[Any, Any, list[np.ndarray]]  # The prediction, the loss, and a batch.


def convolutions(rng: np.random.Generator, dtype: str) -> Problem:
    """A small VGG for CIFAR-10: three stages of two convolutions, each with a batch norm."""
    y, channels = layers.Input("images", (None, 32, 32, 3)), 3
    for stage, width in enumerate([32, 64, 128]):
        for name in (f"{stage}a", f"{stage}b"):
            sizes = {"in_channels": channels, "out_channels": width, "kernel_size": 3}
            y = layers.Conv2D(f"conv{name}", padding="same", bias=False, **sizes)(y)
            y, channels = activations.ReLU()(layers.BatchNorm(f"norm{name}", n_in=width)(y)), width
        y = layers.MaxPool2D(kernel_size=2, stride=2)(y)
    logits = layers.Linear("classes", n_in=4 * 4 * channels, n_out=10)(layers.Flatten(y))
    batch = [rng.standard_normal((64, 32, 32, 3), dtype), rng.integers(0, 10, 64)]
    return logits, loss.CrossEntropy(expect_logits=True), batch


def transformer(rng: np.random.Generator, dtype: str) -> Problem:
    block = layers.TransformerBlock(d_model=256, n_head=4, is_causal=True)
    batch = list(rng.standard_normal((2, 8, 256, 256), dtype))
    return block(layers.Input("tokens", (None, 256, 256))), loss.SquaredError(), batch


PROBLEMS = {
    "6 convolutions with batch norms, 64x32x32x3": convolutions,
    "causal transformer block, 4 heads, 8x256x256": transformer,
}


def training_step(problem: Callable[..., Problem], dtype: str, mode: Any) -> Callable[[], Any]:
    """A step of Adam that gives the loss, on a new model that always starts the same."""
    prediction, criterion, batch = problem(np.random.default_rng(0), dtype)
    model = Model(prediction).initialize(seed=0)
    return partial(model.compile_train(optim.adam(1e-3), criterion, {"mode": mode}), *batch)
