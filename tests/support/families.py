"""What the modules of tests/ops offer to the tests that hold for every Op.

Each may define `FAMILIES`, a list of small uses; `LARGE`, uses that are shared among threads, as
{name: (build, *shapes)}; and `other_graphs(dtype)`, which yields the (inputs, outputs, values) that
reach any Op class or CUDA kernel which its families do not.
"""

from importlib import import_module
from pathlib import Path

import pytest

MODULES = [
    import_module(f"tests.ops.{path.stem}")
    for path in sorted((Path(__file__).parents[1] / "ops").glob("test_*.py"))
]
FAMILIES = [family for module in MODULES for family in getattr(module, "FAMILIES", [])]
BY_NAME = {family.name: family for family in FAMILIES}
LARGE = {name: use for module in MODULES for name, use in getattr(module, "LARGE", {}).items()}

each_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)


def other_graphs(dtype):
    for module in MODULES:
        yield from getattr(module, "other_graphs", lambda dtype: [])(dtype)
