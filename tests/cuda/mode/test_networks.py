"""The benchmark's four networks, at their full width on small images, against the CPU."""

import sys

import numpy as np
import pytest

from tests.cuda.mode.checks import STRICT
from tests.support.processes import ROOT

sys.path.append(str(ROOT / "benchmarks"))
import modern_steps
from modern_networks import NETWORKS

pytestmark = [pytest.mark.cuda, pytest.mark.slow, pytest.mark.once]
# The last batch norms need several values for each channel, or they magnify rounding.
IMAGES = {"ResNet-18": (2, 16), "MobileNet": (4, 33), "U-Net": (1, 8), "ViT": (2, 8)}
CASES = [
    pytest.param(
        name, written, marks=[] if (name, written) == ("ViT", "layers") else pytest.mark.long
    )
    for name in NETWORKS
    for written in ("layers", "plain")
]


@pytest.mark.parametrize(("name", "written"), CASES)
def test_training_matches_the_cpu(name, written, caplog):
    (batch, side), network = IMAGES[name], NETWORKS[name]
    labels = (batch, side, side)[: len(network.labels)]
    network = network._replace(images=(batch, 3, side, side), labels=labels)
    steps = [modern_steps.ours(network, written == "plain", mode) for mode in (STRICT, "NATIVE")]
    ours, expected = ([step() for _ in range(3)] for step in steps)
    np.testing.assert_allclose(ours, expected, rtol=1e-3)
    assert ours[2] < ours[0] and "step by step" not in caplog.text
