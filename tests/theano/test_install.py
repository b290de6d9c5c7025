"""`install`, the modules that it offers, and the settings."""

import doctest
import importlib
import pickle
import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_ops as po
from pytensor_ops.theano._modules import MODULES
from tests.support.processes import python


def test_importing_leaves_pytensor_as_it_was(load):
    import pytensor.sparse

    modules = [m for name, m in sys.modules.items() if name.split(".")[0] == "pytensor"]
    owners = [*modules, pt.TensorVariable, pt.TensorType]
    before = [dict(vars(owner)) for owner in owners]
    load()
    for name in MODULES:
        assert importlib.import_module(name) not in modules
    for owner, old in zip(owners, before, strict=True):
        assert all(vars(owner)[name] is value for name, value in old.items())
        added = [value for name, value in vars(owner).items() if name not in old]
        assert all(value.__name__.startswith("pytensor.") for value in added)
    assert not hasattr(pytensor.tensor, "nnet")


def test_submodules_are_attributes_and_missing_names_fail_as_probes_expect(theano):
    assert theano.tensor.signal.downsample.max_pool_2d is po.theano.pool_2d
    assert not theano.gpuarray.pygpu_activated and not theano.sandbox.cuda.dnn.dnn_available()
    assert not hasattr(theano.tensor.nnet, "h_softmax") and not hasattr(theano.config, "nothing")
    with pytest.raises(ImportError):
        import theano.sandbox.cuda.blas
    with pytest.raises(ImportError):
        from theano.tensor import topk  # noqa: F401
    names = {}
    exec("from theano.tensor import *", names)
    assert names["stack"] is theano.tensor.stack and names["nnet"].relu is po.theano.relu


def test_a_function_and_a_module_may_share_a_name(T):
    from theano.ifelse import ifelse
    from theano.tensor.var import TensorVariable

    assert TensorVariable is pt.TensorVariable and T.var is pt.var
    assert ifelse(T.constant(0), 1.0, 2.0).eval() == 2


def test_a_real_theano_is_refused_but_a_mere_folder_is_not(load, tmp_path, monkeypatch):
    (marker := tmp_path / "theano/__init__.py").parent.mkdir()
    marker.touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match="a real Theano is installed"):
        po.theano.install()
    marker.unlink()
    importlib.invalidate_caches()
    theano, finders = load(), list(sys.meta_path)
    assert load() is theano and sys.meta_path == finders


def test_flags_override_the_file(load, tmp_path, monkeypatch):
    text = (
        "[global]\nfloatX = float32\nmode = FAST_COMPILE\n[scan]\nallow_gc = True\n[lib]\ncnmem=1"
    )
    (tmp_path / "rc").write_text(text)
    monkeypatch.setenv("THEANORC", str(tmp_path / "rc"))
    theano = load("mode=NATIVE, dnn.conv.algo_fwd=time_once,")
    assert theano.tensor.matrix().dtype == "float32" and theano.config.mode == "NATIVE"
    assert theano.config.scan.allow_gc is pytensor.config.scan__allow_gc is True
    assert theano.config.dnn.conv.algo_fwd == "time_once"


@pytest.mark.parametrize(
    ("flags", "linker", "device"),
    [
        ("mode=NATIVE", "native", None),
        ("mode=CUDA", "cuda", 0),
        ("mode=FAST_RUN,device=gpu", "cuda", 0),
        ("device=cuda1,mode=FAST_RUN", "cuda", 1),
        ("device=cuda,mode=NATIVE", "native", None),
    ],
)
def test_one_setting_chooses_the_mode(load, flags, linker, device):
    theano = load(flags)
    x = theano.tensor.vector()
    for mode in (None, "FAST_RUN"):
        chosen = theano.function([x], 2 * x, mode=mode).maker.mode.linker
        assert (chosen.po_name, getattr(chosen, "device", None)) == (linker, device)
    assert theano.gpuarray.pygpu_activated == (linker == "cuda")


def test_settings_that_cannot_apply_say_so(theano):
    with pytest.warns(UserWarning, match="no compute_test_value"):
        theano.config.compute_test_value = "raise"
    with pytest.warns(UserWarning, match="put base_compiledir=x in PYTENSOR_FLAGS"):
        theano.config.base_compiledir = "x"
    with pytest.raises(ValueError, match="device must be 'cpu'"):
        theano.config.device = "opencl0:0"


def test_changed_flags_come_back(theano):
    with theano.change_flags({"scan.allow_gc": True}, floatX="float32", device="cuda"):
        assert (pytensor.config.floatX, theano.config.device) == ("float32", "cuda")
    assert (pytensor.config.floatX, theano.config.device) == ("float64", "cpu")
    assert not pytensor.config.scan__allow_gc


@pytest.mark.once
def test_running_an_old_script(tmp_path):
    (tmp_path / "beside.py").write_text("import theano.tensor as T")
    (tmp_path / "old.py").write_text(
        "import os, sys\n"
        "assert 'theano' not in sys.modules\n"
        "os.environ['THEANO_FLAGS'] = 'floatX=float32'\n"
        "from beside import T\n"
        "if __name__ == '__main__': print(T.vector().dtype, sys.argv[1:])"
    )
    output = python("-m", "pytensor_ops.theano", tmp_path / "old.py", "-x", THEANORC="")
    assert output == "float32 ['-x']\n"


@pytest.mark.parametrize(
    "name",
    ["__init__", "abstract_conv", "bn", "compile", "dnn", "gradient", "graph", "random", "tensor"],
)
def test_docstring_examples(load, name):
    load()
    failed, attempted = doctest.testmod(
        importlib.import_module(f"pytensor_ops.theano.{name}".removesuffix(".__init__"))
    )
    assert attempted and not failed


def test_a_stream_pickles_without_the_installed_names(theano):
    stream = theano.sandbox.rng_mrg.MRG_RandomStreams(1)
    stream.uniform((2,))
    data = pickle.dumps(stream, protocol=0)
    assert b"\nctheano" not in data and b"pytensor_ops.theano.random" in data
    np.testing.assert_equal(pickle.loads(data).normal((3,)).eval(), stream.normal((3,)).eval())
