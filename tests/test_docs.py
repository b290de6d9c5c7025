"""The examples in the README, the manual, the docstrings and examples/ run."""

import doctest
import re
from operator import attrgetter

import matplotlib.image
import pytensor
import pytest

import pytensor_ops as po
from tests.support.backends import QUICK, named
from tests.support.processes import ROOT, python

PUBLIC = [name for name in po.__all__ if callable(getattr(po, name))]
PUBLIC += [f"optim.{name}" for name in po.optim.__all__]
THEANO = [f"theano.{name}" for name in (*po.theano.nnet.__all__, *po.theano.pool.__all__)]
GPU_PAGES = [pytest.param(f"docs/{name}.md", marks=pytest.mark.cuda) for name in ("cuda", "own-op")]


@pytest.mark.parametrize("page", ["README.md", "docs/native.md", "docs/pytorch.md", *GPU_PAGES])
def test_examples_print_what_they_say(page, capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    promised = re.findall(r"^print\(.*\)  # (.*)$", "".join(blocks), re.MULTILINE)
    with pytensor.config.change_flags(floatX=pytensor.config.floatX):  # A page may set it.
        exec("".join(blocks), {"__name__": "page"})
    assert promised and capsys.readouterr().out.splitlines() == promised


@pytest.mark.parametrize(
    "name", [*PUBLIC, *THEANO, "native.mode", *named(*(f"cuda.{n}" for n in po.cuda.__all__))]
)
def test_docstring_example(name):
    test = doctest.DocTestParser().get_doctest(attrgetter(name)(po).__doc__, {}, name, None, None)
    with pytensor.config.change_flags(mode=QUICK):
        failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/reference.rst").read_text()
    listed = re.findall(r"^\.\. (?:autofunction|autoclass|data):: (\w+)$", reference, re.MULTILINE)
    # With `:members:`, Sphinx takes all of a module's `__all__`.
    listed += re.findall(r"automodule:: pytensor_ops\.(\w+)\n   :members:\n", reference)
    assert sorted(listed) == sorted(po.__all__)


def test_the_guides_name_every_function():
    overview = (ROOT / "docs/api.md").read_text()
    names = [re.sub(r"^optim\.|(?<=pool)[13]d$", "", name) for name in PUBLIC]
    assert [name for name in names if not re.search(rf"`{name}(2d)?`", overview)] == []
    guide = (ROOT / "docs/theano.md").read_text()
    assert [name for name in THEANO if not re.search(rf"\b{name[7:]}\b", guide)] == []


@pytest.mark.once
@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    picture = tmp_path / "glimpses.png"
    options = dict(MPLCONFIGDIR=str(tmp_path))
    output = python("examples/attention_digits.py", "--steps=400", "--picture", picture, **options)
    learned, fixed = map(float, re.findall(r"([\d.]+)%", output))
    assert learned > 60 and learned > fixed + 15
    assert matplotlib.image.imread(picture).std() > 0.1


@pytest.mark.slow
def test_the_theano_example_learns():
    flags = "linker=py,optimizer_excluding=fusion,cxx="
    output = python("examples/theano_lenet.py", 8, PYTENSOR_FLAGS=flags)
    assert float(re.findall(r"([\d.]+)%", output)[-1]) < 6
