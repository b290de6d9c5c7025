"""The public functions keep their arguments. fixtures/signatures.txt has a line for each.

After adding a function or an optional argument, run `python -m tests.test_signatures`. A released
line may only gain arguments that have defaults.
"""

import inspect

import pytensor_ops as po
from tests.fixtures.record import FOLDER

PINNED = FOLDER / "signatures.txt"
MODULES = [po, po.optim, po.cuda, po.native, po.theano, po.theano.nnet, po.theano.pool]


def signatures():
    for module in MODULES:
        for name in module.__all__:
            value, text = getattr(module, name), ""
            if callable(value):
                given = inspect.signature(value).parameters.values()
                text = inspect.Signature([p.replace(annotation=p.empty) for p in given])
            yield f"{module.__name__}.{name}{text}"


def test_the_public_signatures_are_those_pinned():
    assert sorted(signatures()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(signatures())))
