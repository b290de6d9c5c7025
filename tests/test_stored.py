"""What earlier releases pickled still opens."""

import gzip
import pickle

import numpy as np
import pytensor
import pytest

from pytensor_ops.ops._base import NativeOp
from pytensor_ops.ops.kernel_op import KernelOp
from tests.fixtures.record import FOLDER
from tests.fixtures.record_theano import IMAGES
from tests.support.backends import CUDA, FRAMEWORK, assert_close
from tests.support.processes import script


def op_classes(cls=NativeOp):
    if cls is KernelOp:
        return set()  # Its subclasses are the tests' own.
    own = set() if cls.__name__.endswith("Op") else {cls}  # Only base classes end so.
    return own.union(*map(op_classes, cls.__subclasses__()))


def fixtures():
    paths = sorted(FOLDER.glob(f"format*-pytensor{pytensor.__version__}.pkl.gz"))
    assert paths, "no fixture for this PyTensor: run python -m tests.fixtures.record"
    return paths


@pytest.mark.cuda
@pytest.mark.slow
def test_a_function_compiled_for_the_gpu_stays_there():
    for path in fixtures():
        stored = pickle.loads(gzip.decompress(path.read_bytes()))
        _, values, recorded = stored["functions"][0]
        for results in CUDA.calls(stored["cuda"], *values):
            for result, value in zip(results, recorded, strict=True):
                assert_close(result, value, 1e-11)


@pytest.mark.cuda
def test_training_resumes_from_shared_variables():
    stored = [pickle.loads(gzip.decompress(path.read_bytes())) for path in fixtures()]
    trainers = [trainer for each in stored for trainer in each.get("shared", [])]
    for variables, step, following in trainers:
        step()
        for variable, value in zip(variables, following, strict=True):
            assert_close(variable.get_value(), value, 1e-12)
    assert len(trainers) >= 2


def test_an_old_style_model_goes_on_training():
    stored = [pickle.loads(gzip.decompress(path.read_bytes())) for path in fixtures()]
    models = [each["theano"] for each in stored if "theano" in each]
    for model in models:
        x, w, *on_device = model["variables"]
        before = w.get_value()
        costs = [model["step"](IMAGES)["cost"] for _ in range(2)]
        np.testing.assert_allclose(costs, model["costs"], rtol=1e-12)
        assert x and w and (w.get_value() != before).all()
        assert [v.get_value().tolist() for v in on_device] == [[1, 1]] * 2
    assert models


@pytest.mark.slow
def test_fixtures_give_their_recorded_results():
    stored = set()
    for path in fixtures():
        # The package is imported by the pickle alone, as in a user's process.
        stored.update(
            script(f"""
                import gzip, pickle
                import numpy as np, pytensor
                from pytensor.compile.mode import Mode
                from pytensor.graph.traversal import ancestors

                stored = pickle.load(gzip.open({str(path)!r}))
                inputs, outputs, *call = stored["graph"]
                plain = pytensor.function(inputs, outputs, mode=Mode("py", None))
                for function, values, recorded in [(plain, *call), *stored["functions"]]:
                    for result, value in zip(function(*values), recorded, strict=True):
                        np.testing.assert_allclose(result, value, 1e-9, 1e-11, strict=True)
                    # Some Ops are only made by rewrites.
                    print(*(type(n.op).__name__ for n in function.maker.fgraph.apply_nodes))
                print(*(type(v.owner.op).__name__ for v in ancestors(outputs) if v.owner))
            """).split()
        )
    assert {cls.__name__ for cls in op_classes()} <= stored


@pytest.mark.slow
def test_a_function_compiled_for_jax_and_a_vectorised_graph():
    paths = sorted(FOLDER.glob(f"jax*-pytensor{pytensor.__version__}.pkl.gz"))
    assert paths
    for path in paths:
        modules = script(f"""
            import gzip, pickle
            import numpy as np, pytensor

            stored = pickle.load(gzip.open({str(path)!r}))
            if {FRAMEWORK == "pytorch"}:
                import torch

                torch.compiler.set_stance("force_eager")
            compiled_now = pytensor.function(*stored["graph"], mode={FRAMEWORK.upper()!r})
            for function in (stored["function"], compiled_now):
                results = function(*stored["values"])
                for result, value in zip(results, stored["results"], strict=True):
                    np.testing.assert_allclose(result, value, 1e-9, 1e-11)
            print(*(type(n.op).__module__ for n in stored["function"].maker.fgraph.apply_nodes))
        """)
        assert "pytensor_ops.backends._jax_shape" in modules.split()
