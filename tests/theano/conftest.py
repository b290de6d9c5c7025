import importlib
import os
import sys

import pytensor
import pytest

import pytensor_ops as po
from tests.support.backends import QUICK


@pytest.fixture
def load(monkeypatch):
    """Imports `theano` with given THEANO_FLAGS, and leaves no trace of it for later tests."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setenv("THEANORC", os.devnull)

    def imported(flags=""):
        monkeypatch.setenv("THEANO_FLAGS", flags)
        po.theano.install()
        return importlib.import_module("theano")

    from pytensor_ops.theano.configuration import config

    kept = {name: getattr(pytensor.config, name) for name in ("floatX", "scan__allow_gc")}
    with config.change_flags(mode=QUICK, **kept), pytensor.config.change_flags(cxx=""):
        yield imported
    for name in [name for name in sys.modules if name.split(".")[0] == "theano"]:
        del sys.modules[name]


@pytest.fixture
def theano(load):
    return load()


@pytest.fixture
def T(theano):
    return theano.tensor
