"""scikit-learn's handwritten digits, placed at random on a cluttered canvas.

The digits are the test part of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository), which ships with scikit-learn.
"""

import numpy as np
from attention_network import CANVAS
from scipy.ndimage import zoom
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

DIGIT, FRAGMENT, FRAGMENTS = 16, 6, 4


class ClutteredDigits:
    """An endless supply of canvases made from one set of digits."""

    def __init__(self, digits: np.ndarray, labels: np.ndarray) -> None:
        self.digits, self.labels = digits, labels

    def sample(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Canvases of shape (count, 1, 48, 48), and their labels."""
        canvases = np.zeros((count, CANVAS, CANVAS), "float32")
        everyone = np.arange(count)

        def windows(images: np.ndarray, size: int) -> np.ndarray:
            shape = (size, size)
            return np.lib.stride_tricks.sliding_window_view(images, shape, (1, 2), writeable=True)

        def paste(pieces: np.ndarray) -> None:
            places = windows(canvases, pieces.shape[-1])
            where = (everyone, *rng.integers(places.shape[1], size=(2, count)))
            places[where] = np.maximum(places[where], pieces)

        for _ in range(FRAGMENTS):
            donors = rng.integers(len(self.digits), size=count)
            corners = rng.integers(DIGIT - FRAGMENT + 1, size=(2, count))
            paste(windows(self.digits, FRAGMENT)[donors, *corners])
        chosen = rng.integers(len(self.digits), size=count)
        paste(self.digits[chosen])
        return canvases[:, None], self.labels[chosen]


def load() -> tuple[ClutteredDigits, ClutteredDigits]:
    """The training and the test supply. No digit, nor a fragment of one, is in both."""
    data = load_digits()
    digits = zoom(data.images / 16, (1, DIGIT / 8, DIGIT / 8), order=1).astype("float32")
    train, test = train_test_split(
        np.arange(len(digits)), test_size=0.2, random_state=0, stratify=data.target
    )
    return (
        ClutteredDigits(digits[train], data.target[train]),
        ClutteredDigits(digits[test], data.target[test]),
    )
