"""A network that learns where to look.

Each 48x48 canvas holds one handwritten digit among fragments of others. The classifier gets to
see only a 12x12 glimpse. A small locator network chooses where that glimpse goes, and nobody
tells it where the digit is: `attention_crop` is differentiable in its location and scale, so the
classifier's errors teach the locator too.

Run it with `make demo`, or `python examples/attention_digits.py --help`.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import cluttered_digits
import numpy as np
import pytensor
import pytensor.tensor as pt
from cluttered_digits import CANVAS, ClutteredDigits
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from pytensor.tensor import TensorVariable as Tensor
from tqdm import trange

import pytensor_ops as po

GLIMPSE, BATCH, LEARNING_RATE = 12, 64, 3e-3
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
        self.parameters.append(pytensor.shared(value.astype("float32"), shape=value.shape))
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


def compile_step(network: Network) -> Callable[..., np.ndarray]:
    """(images, labels, learning rate) -> the loss, updating the network."""
    labels, rate = pt.lvector("labels"), pt.fscalar("rate")
    loss = po.sparse_softmax_cross_entropy(network.logits, labels).mean()
    updates = po.optim.adam(loss, network.parameters, rate)
    return pytensor.function([network.images, labels, rate], loss, updates=updates)


def train(network: Network, data: ClutteredDigits, steps: int, title: str) -> None:
    print(f"{title}: compiling (slow only the first time)", flush=True)
    step = compile_step(network)
    step(*data.sample(network.rng, BATCH), np.float32(0))
    start = time.perf_counter()
    with trange(steps, desc=title, unit="step", mininterval=0.5) as progress:
        for i in progress:
            rate = np.float32(LEARNING_RATE * (1 - i / steps))
            loss = step(*data.sample(network.rng, BATCH), rate)
            if i % 50 == 0:
                progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    print(f"{title}: trained in {time.perf_counter() - start:.0f} s")


def look(network: Network, images: np.ndarray) -> list[np.ndarray]:
    """The predicted labels, and each glimpse with its location and scale."""
    outputs = [network.logits, network.glimpse, network.location, network.scale]
    logits, *others = pytensor.function([network.images], outputs)(images)
    return [logits.argmax(axis=1), *others]


def draw(path: Path, images: np.ndarray, labels: np.ndarray, seen: list[np.ndarray]) -> None:
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    columns = figure.subplots(2, 8).T
    for (above, below), image, label, guess, glimpse, location, scale in zip(
        columns, images, labels, *seen, strict=False
    ):
        size = GLIMPSE / scale
        box = Rectangle((location - size / 2)[::-1], *size[::-1], fill=False, color="orange", lw=2)
        above.imshow(image[0], cmap="gray")
        above.add_patch(box)
        above.set_title(f"label {label}")
        below.imshow(glimpse[0], cmap="gray")
        below.set_title(f"read as {guess}", color="black" if guess == label else "red")
        above.set_axis_off()
        below.set_axis_off()
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a network that learns where to look.")
    parser.add_argument("--steps", type=int, default=4000, help="training steps per network")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the batches")
    parser.add_argument("--picture", type=Path, default=Path("glimpses.png"), help="where to draw")
    options = parser.parse_args()
    if options.steps < 1 or not options.picture.parent.is_dir():
        parser.error("--steps must be positive, and the folder of --picture must exist")

    training, test = cluttered_digits.load()
    images, labels = test.sample(np.random.default_rng(0), 5000)
    scores = {}
    for title, attend in [("Learned glimpse", True), ("Fixed whole-canvas glimpse", False)]:
        network = Network(np.random.default_rng(options.seed), attend)
        train(network, training, options.steps, title)
        seen = look(network, images)
        scores[title] = np.mean(seen[0] == labels)
        if attend:
            draw(options.picture, images, labels, seen)

    print(f"\nAccuracy on {len(labels)} canvases, from {len(test.labels)} digits never trained on:")
    for title, score in scores.items():
        print(f"  {title + ':':28}{score:.1%}")
    print(f"The glimpses are in {options.picture}")


if __name__ == "__main__":
    main()
