"""Training steps that are written with pytensor-ml's layers, losses and optimiser alone."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np
from pytensor_ml import activations, layers, loss, optim
from pytensor_ml.model import Model

Problem = tuple[Any, Any, list[np.ndarray]]  # The prediction, the loss, and a batch.


def _classifier(
    shape: tuple[int, ...], stages: list[list[int]], rng: np.random.Generator, dtype: str
) -> Problem:
    """Each stage lists the widths of its 3x3 convolutions, and ends with a max pooling."""
    y = layers.Input("images", (None, *shape[1:]))
    for stage, widths in enumerate(stages):
        for i, width in enumerate(widths):
            sizes = {"in_channels": y.type.shape[-1], "out_channels": width, "kernel_size": 3}
            y = layers.Conv2D(f"conv{stage}{i}", padding="same", bias=False, **sizes)(y)
            y = activations.ReLU()(layers.BatchNorm(f"norm{stage}{i}")(y))
        y = layers.MaxPool2D(kernel_size=2, stride=2)(y)
    logits = layers.Linear("classes", n_in=prod(y.type.shape[1:]), n_out=10)(layers.Flatten(y))
    batch = [rng.standard_normal(shape, dtype), rng.integers(0, 10, shape[0])]
    return logits, loss.CrossEntropy(expect_logits=True), batch


# For MNIST and for CIFAR-10. The wider a network, the more of pytensor-ml's time is in BLAS.
narrow = partial(_classifier, (128, 28, 28, 1), [[16], [32]])
wide = partial(_classifier, (64, 32, 32, 3), [[32, 32], [64, 64], [128, 128]])


def transformer(rng: np.random.Generator, dtype: str) -> Problem:
    block = layers.TransformerBlock(d_model=256, n_head=4, is_causal=True)
    batch = list(rng.standard_normal((2, 8, 256, 256), dtype))
    return block(layers.Input("tokens", (None, 256, 256))), loss.SquaredError(), batch


PROBLEMS = {
    "narrow": ("2 convolutions with batch norms, 16 and 32 wide, 128x28x28x1", narrow),
    "wide": ("6 convolutions with batch norms, 32 to 128 wide, 64x32x32x3", wide),
    "transformer": ("causal transformer block, 4 heads, 8x256x256", transformer),
}


def training_step(problem: Callable[..., Problem], dtype: str, mode: Any) -> Callable[[], Any]:
    """A step of Adam that gives the loss, on a new model that always starts the same."""
    prediction, criterion, batch = problem(np.random.default_rng(0), dtype)
    model = Model(prediction).initialize(seed=0)
    return partial(model.compile_train(optim.adam(1e-3), criterion, {"mode": mode}), *batch)
