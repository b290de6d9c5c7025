"""The network and the training step of attention_digits.py."""

from collections.abc import Callable

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable as Tensor

import pytensor_ops as po

CANVAS, GLIMPSE, BATCH = 48, 12, 64
# The locator's map has one cell for each 4x4 pixels. These are their centres.
CELL_CENTRES = np.indices((CANVAS // 4,) * 2, "float32").reshape(2, -1).T * 4 + 1.5


class Network:
    """With `attend`, a locator and a classifier; without, the classifier alone."""

    def __init__(self, rng: np.random.Generator, attend: bool) -> None:
        self.rng, self.parameters = rng, []
        self.images = pt.tensor("images", dtype="float32", shape=(None, 1, CANVAS, CANVAS))
        batch = self.images.shape[0]

        # Step 1: choose where to look. `scale` is glimpse pixels per canvas pixel.
        if attend:
            self.location = self.locate(self.images)
            scale = pt.exp(self.parameter(np.log([0.3, 0.3])))
        else:
            self.location = pt.full((batch, 2), np.float32((CANVAS - 1) / 2))
            scale = np.float32(GLIMPSE / CANVAS)
        self.scale = pt.broadcast_to(scale, (batch, 2))

        # Step 2: look.
        self.glimpse = po.attention_crop(self.images, self.location, self.scale, GLIMPSE)

        # Step 3: say which digit that was.
        self.logits = self.classify(self.glimpse)

    def parameter(self, value: np.ndarray) -> Tensor:
        self.parameters.append(po.shared(value.astype("float32"), shape=value.shape))
        return self.parameters[-1]

    def convolve(self, x: Tensor, channels: int, size: int, **options: int | str) -> Tensor:
        """A convolution layer. Our Ops keep static shapes, so `x` can tell its channels."""
        shape = (channels, x.type.shape[1], size, size)
        weights = self.parameter(self.rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape))
        return po.conv2d(x, weights, self.parameter(np.zeros(channels)), **options)

    def locate(self, images: Tensor) -> Tensor:
        """Score each cell of the canvas, and return the expected position under a softmax.

        A dense layer that outputs coordinates often never starts to move. This does.
        """
        x = po.relu(self.convolve(images, 16, 6, stride=2, padding=2))
        x = po.relu(self.convolve(po.max_pool2d(x, 2), 16, 3, padding="same"))
        scores = self.convolve(x, 1, 5, padding="same").reshape((-1, len(CELL_CENTRES)))
        return po.softmax(scores) @ CELL_CENTRES

    def classify(self, glimpse: Tensor) -> Tensor:
        x = po.relu(self.convolve(glimpse, 32, 3, padding="same"))
        x = po.max_pool2d(po.lrn(x, 5, alpha=0.1), 2)
        x = po.relu(po.max_pool2d(self.convolve(x, 48, 3, padding="same"), 2))
        # A filter as large as its input is a dense layer.
        x = po.relu(self.convolve(x, 64, 3))
        return self.convolve(x, 10, 1).reshape((-1, 10))


def compile_step(network: Network, mode: str | None = None) -> Callable[..., np.ndarray]:
    """(images, labels, learning rate) -> the loss, updating the network."""
    labels, rate = pt.lvector("labels"), pt.fscalar("rate")
    loss = po.sparse_softmax_cross_entropy(network.logits, labels).mean()
    updates = po.optim.adam(loss, network.parameters, rate)
    return pytensor.function([network.images, labels, rate], loss, updates=updates, mode=mode)
