"""The public functions keep their arguments. fixtures/signatures.txt has a line for each.

After adding a function or an optional argument, run `python -m tests.test_signatures`. A released
line may only gain arguments that have defaults.
"""

import importlib
import inspect
import pkgutil

import pytensor_ops as po
from tests.fixtures.record import FOLDER

PINNED = FOLDER / "signatures.txt"
MODULES = [po, po.optim, po.cuda, po.native, po.theano]
MODULES += [
    importlib.import_module(f"{po.theano.__name__}.{module.name}")
    for module in pkgutil.iter_modules(po.theano.__path__)
    if not module.name.startswith("_")
]


def public(module):
    """With the methods of Theano's random streams."""
    for name in getattr(module, "__all__", []):
        yield name, (value := getattr(module, name))
        if name.endswith("RandomStreams"):
            methods = inspect.getmembers(value, inspect.isfunction)
            yield from ((f"{name}.{own}", method) for own, method in methods if own[0] != "_")


def signatures():
    for module in MODULES:
        for name, value in public(module):
            text = ""
            # Only arguments of our own. Those of PyTensor and of a dict differ between versions.
            is_ours = callable(value) and value.__module__.startswith("pytensor_ops")
            if is_ours and not issubclass(value if inspect.isclass(value) else object, dict):
                given = inspect.signature(value).parameters.values()
                text = inspect.Signature([p.replace(annotation=p.empty) for p in given])
            yield f"{module.__name__}.{name}{text}"


def test_the_public_signatures_are_those_pinned():
    assert sorted(signatures()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(signatures())))
