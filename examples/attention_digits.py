"""A network that learns where to look.

Each 48x48 canvas holds one handwritten digit among fragments of others. The classifier gets to
see only a 12x12 glimpse. A small locator network chooses where that glimpse goes, and nobody
tells it where the digit is: `attention_crop` is differentiable in its location and scale, so the
classifier's errors teach the locator too. attention_network.py has the layers.

Run it with `make demo`, or `python examples/attention_digits.py --help`.
"""

import argparse
import time
from pathlib import Path

import cluttered_digits
import numpy as np
import pytensor
from attention_network import BATCH, GLIMPSE, Network, compile_step
from cluttered_digits import ClutteredDigits
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from tqdm import trange

import pytensor_ops as po

LEARNING_RATE = 3e-3


def train(network: Network, data: ClutteredDigits, steps: int, title: str, mode: str) -> None:
    step = compile_step(network, mode)
    step(*data.sample(network.rng, BATCH), np.float32(0))
    start = time.perf_counter()
    with trange(steps, desc=title, unit="step", mininterval=0.5) as progress:
        for i in progress:
            rate = np.float32(LEARNING_RATE * (1 - i / steps))
            loss = step(*data.sample(network.rng, BATCH), rate)
            if i % 50 == 0:
                progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    print(f"{title}: trained in {time.perf_counter() - start:.0f} s")


def look(network: Network, images: np.ndarray, mode: str) -> list[np.ndarray]:
    """The predicted labels, and each glimpse with its location and scale."""
    outputs = [network.logits, network.glimpse, network.location, network.scale]
    logits, *others = pytensor.function([network.images], outputs, mode=mode)(images)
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
    parser.add_argument("--canvases", type=int, default=5000, help="how many to score on")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the batches")
    parser.add_argument("--picture", type=Path, default=Path("glimpses.png"), help="where to draw")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where to run")
    options = parser.parse_args()
    if min(options.steps, options.canvases) < 1:
        parser.error("--steps and --canvases must be positive")
    if not options.picture.parent.is_dir():
        parser.error("the folder of --picture must exist")
    # This is all that differs between the two: `po.shared` parameters stay wherever the step runs.
    mode = "CUDA" if options.device == "cuda" else "NATIVE"
    if mode == "CUDA":
        try:
            po.cuda.devices()
        except RuntimeError as error:
            parser.error(str(error))

    training, test = cluttered_digits.load()
    images, labels = test.sample(np.random.default_rng(0), options.canvases)
    scores = {}
    for title, attend in [("Learned glimpse", True), ("Fixed whole-canvas glimpse", False)]:
        network = Network(np.random.default_rng(options.seed), attend)
        train(network, training, options.steps, title, mode)
        seen = look(network, images, mode)
        scores[title] = np.mean(seen[0] == labels)
        if attend:
            draw(options.picture, images, labels, seen)

    print(f"\nAccuracy on {len(labels)} canvases, from {len(test.labels)} digits never trained on:")
    for title, score in scores.items():
        print(f"  {title + ':':28}{score:.1%}")
    print(f"The glimpses are in {options.picture}")


if __name__ == "__main__":
    main()
