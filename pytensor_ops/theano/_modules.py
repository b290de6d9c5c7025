"""What each of Theano's modules holds.

A source is a module's name, which stands for its public names, or a dict, or a function that gives
a dict when the module is first imported. A later source overrides an earlier one.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor import printing
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable, equal_computations
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.type import Type
from pytensor.raise_op import Assert
from pytensor.scan.utils import until
from pytensor.tensor.elemwise import CAReduce, Elemwise

from pytensor_ops.theano import abstract_conv, bn, dnn, gradient, graph, nnet, pool, random
from pytensor_ops.theano.configuration import config, uses_cuda

Source = str | dict[str, Any] | Callable[[], dict[str, Any]]


def _named(*values: Any) -> dict[str, Any]:
    return {value.__name__: value for value in values}


def _gpu_flags() -> dict[str, Any]:
    return dict.fromkeys(["pygpu_activated", "cuda_available", "cuda_enabled"], uses_cuda())


_OURS = "pytensor_ops.theano."
_GRAPH = _named(Apply, Constant, FunctionGraph, Op, Type, Variable)
_COMPILE: list[Source] = [
    _named(pytensor.Mode, pytensor.OpFromGraph, pytensor.Out),
    {"as_op": pytensor.wrap_py},
    _OURS + "compile",
]
_SCAN: list[Source] = [_OURS + "loops", _named(graph.clone)]
_TENSOR: list[Source] = [
    "pytensor.tensor",
    _named(Apply, CAReduce, Constant, Elemwise, Op, Variable),
    _named(gradient.grad, pytensor.gradient.verify_grad),
    {"Lop": pytensor.Lop, "Rop": pytensor.Rop},
    _OURS + "tensor",
]
_CONFIG = {"config": config, "change_flags": config.change_flags}
_CONTIGUOUS = _named(dnn.gpu_contiguous)

MODULES: dict[str, list[Source]] = {
    "theano": [
        *_COMPILE,
        *_SCAN,
        _GRAPH,
        _CONFIG,
        _named(gradient.grad, pt.dot),
        {"Lop": pytensor.Lop, "Rop": pytensor.Rop, "pp": printing.pp, "pprint": printing.pprint},
        {"__version__": "1.0.5", "_asarray": np.asarray},
    ],
    "theano.compat": [_named(OrderedDict)],
    "theano.compat.python2x": [_named(OrderedDict)],
    "theano.compile": [
        "pytensor.compile",
        "pytensor.compile.mode",
        _named(SharedVariable),
        *_COMPILE,
    ],
    "theano.compile.mode": ["pytensor.compile.mode"],
    "theano.compile.nanguardmode": ["pytensor.compile.debug.nanguardmode"],
    "theano.compile.ops": ["pytensor.compile.ops", {"as_op": pytensor.wrap_py}],
    "theano.compile.sharedvalue": [_named(SharedVariable), _OURS + "compile"],
    "theano.configparser": [_CONFIG],
    "theano.gof": [_GRAPH, "pytensor.graph.utils"],
    "theano.gof.graph": [_GRAPH, _OURS + "graph"],
    "theano.gpuarray": [_gpu_flags],
    "theano.gpuarray.basic_ops": [_CONTIGUOUS],
    "theano.gpuarray.dnn": [_OURS + "dnn"],
    "theano.gradient": ["pytensor.gradient", _OURS + "gradient"],
    "theano.ifelse": [{"ifelse": pytensor.ifelse}],
    "theano.printing": ["pytensor.printing"],
    "theano.sandbox": [],
    "theano.sandbox.cuda": [_gpu_flags],
    "theano.sandbox.cuda.basic_ops": [_CONTIGUOUS],
    "theano.sandbox.cuda.dnn": [_OURS + "dnn", {"dnn_conv": dnn.sandbox_dnn_conv}],
    "theano.sandbox.rng_mrg": [_named(random.MRG_RandomStreams)],
    "theano.scalar": ["pytensor.scalar", {"Scalar": ps.ScalarType}],
    "theano.scan_module": [*_SCAN, _named(until)],
    "theano.scan_module.scan_utils": [_named(equal_computations, graph.clone, until)],
    "theano.sparse": ["pytensor.sparse"],
    "theano.tensor": _TENSOR,
    "theano.tensor.basic": _TENSOR,
    "theano.tensor.elemwise": [_named(CAReduce, Elemwise)],
    "theano.tensor.extra_ops": ["pytensor.tensor.extra_ops"],
    "theano.tensor.fft": ["pytensor.tensor.fft"],
    "theano.tensor.nlinalg": ["pytensor.tensor.linalg", _OURS + "linalg"],
    "theano.tensor.nnet": [
        _OURS + "nnet",
        _named(abstract_conv.conv2d_grad_wrt_inputs, bn.batch_normalization),
    ],
    "theano.tensor.nnet.abstract_conv": [
        _named(nnet.conv2d, nnet.conv3d, nnet.separable_conv2d),
        _OURS + "abstract_conv",
    ],
    "theano.tensor.nnet.bn": [_OURS + "bn"],
    "theano.tensor.nnet.conv": [_OURS + "conv"],
    "theano.tensor.nnet.nnet": [_OURS + "nnet"],
    "theano.tensor.opt": [_named(Assert), {"assert_op": Assert(), "assert_": Assert()}],
    "theano.tensor.shared_randomstreams": [_named(random.RandomStreams)],
    "theano.tensor.sharedvar": [_named(SharedVariable, pt.sharedvar.TensorSharedVariable)],
    "theano.tensor.signal": [],
    "theano.tensor.signal.downsample": [{"max_pool_2d": pool.pool_2d}],
    "theano.tensor.signal.pool": [_OURS + "pool"],
    "theano.tensor.slinalg": ["pytensor.tensor.linalg"],
    "theano.tensor.subtensor": ["pytensor.tensor.subtensor"],
    "theano.tensor.var": [_named(pt.TensorConstant, pt.TensorVariable)],
    "theano.tensor.xlogx": ["pytensor.tensor.xlogx"],
    "theano.updates": [_OURS + "loops"],
}
