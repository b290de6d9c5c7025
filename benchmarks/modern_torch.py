"""The modern networks in PyTorch, with its own layers and its fused AdamW, and in ONNX Runtime."""

import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from modern_layers import STATISTICS, Layers
from modern_networks import Network
from modern_steps import CLIP, DECAY, RATE, batch_for
from torch_pass import freshly_compiled


class TorchLayers(Layers):
    """The first pass makes the tensors, and later ones take them in the same order."""

    relu, silu, gelu = map(staticmethod, (F.relu_, F.silu, F.gelu))
    sigmoid, concatenate = staticmethod(torch.sigmoid), staticmethod(torch.cat)
    attention = staticmethod(F.scaled_dot_product_attention)

    def __init__(self, memory_format: Any, device: str = "cpu") -> None:
        super().__init__()
        self.device = device
        self.memory_format, self.tensors, self.taken = memory_format, [], None

    def _made(self, make: Callable[[], Any]) -> Any:
        if self.taken is None:
            self.tensors.append(make())
            return self.tensors[-1]
        self.taken += 1
        return self.tensors[self.taken - 1]

    def laid_out(self, value: np.ndarray) -> Any:
        tensor = torch.from_numpy(value)
        return tensor.contiguous(memory_format=self.memory_format) if value.ndim == 4 else tensor

    def parameter(self, value: np.ndarray) -> Any:
        return self.laid_out(value).to(self.device).requires_grad_()

    def random(self, shape: tuple[int, ...], spread: float) -> Any:
        return self._made(lambda: Layers.random(self, shape, spread))

    def filled(self, size: int, value: float) -> Any:
        return self._made(lambda: Layers.filled(self, size, value))

    def shape(self, x: Any) -> tuple[int, ...]:
        return tuple(x.shape)

    def conv(
        self, x: Any, width: int, size: int, stride: int = 1, groups: int = 1, padding: Any = None
    ) -> Any:
        w, padding = self.filters(x, width, size, groups), size // 2 if padding is None else padding
        return F.conv2d(x, w, stride=stride, padding=padding, groups=groups)

    def dense(self, x: Any, width: int) -> Any:
        w, bias = self.matrix(x, width)
        return F.linear(x, w.T, bias)

    def batch_norm(self, x: Any) -> Any:
        size = x.shape[1]
        running = [self._made(partial(x.new_full, (size,), value)) for value in (0, 1)]
        return F.batch_norm(x, *running, *self.affine(size), training=True)

    def group_norm(self, x: Any, groups: int) -> Any:
        return F.group_norm(x, groups, *self.affine(self.shape(x)[1]))

    def layer_norm(self, x: Any) -> Any:
        return F.layer_norm(x, self.shape(x)[-1:], *self.affine(self.shape(x)[-1]))

    def max_pool(self, x: Any, size: int = 2) -> Any:
        return F.max_pool2d(x, size, 2, (size - 1) // 2)

    def reflect(self, x: Any) -> Any:
        return F.pad(x, (1, 1, 1, 1), mode="reflect")

    def double(self, x: Any) -> Any:
        return F.interpolate(x, scale_factor=2, mode="bilinear")


class Frozen(TorchLayers, torch.nn.Module):
    """A whole network, for inference."""

    def __init__(self, network: Network, memory_format: Any) -> None:
        TorchLayers.__init__(self, memory_format)
        torch.nn.Module.__init__(self)
        self.build, self.images = network.build, self.laid_out(batch_for(network)[0])
        self.build(self, self.images)

    def parameter(self, value: np.ndarray) -> Any:
        return self.laid_out(value)

    def shape(self, x: Any) -> tuple[int, ...]:
        return tuple(map(int, x.shape))  # So that an export has constant sizes.

    def batch_norm(self, x: Any) -> Any:
        size = self.shape(x)[1]
        return F.batch_norm(x, *(self.filled(size, v) for v in STATISTICS), *self.affine(size))

    def forward(self, x: Any) -> Any:
        self.taken = 0
        return self.build(self, x)


def pytorch_inference(network: Network, channels_last: bool = False) -> Callable[[], np.ndarray]:
    model = Frozen(network, torch.channels_last if channels_last else torch.contiguous_format)
    return torch.inference_mode()(lambda: model(model.images).numpy())


def onnx_inference(network: Network) -> Callable[[], np.ndarray]:
    import onnxruntime

    model, exported = Frozen(network, torch.contiguous_format), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (model.images,), exported, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(exported.getvalue(), options)
    return lambda: session.run(None, {"x": model.images.numpy()})[0]


def pytorch(
    network: Network, channels_last: bool = False, device: str = "cpu", compiled: bool = False
) -> Callable[[], float]:
    layers = TorchLayers(torch.channels_last if channels_last else torch.contiguous_format, device)
    images, labels = map(layers.laid_out, batch_for(network))
    with torch.no_grad():
        network.build(layers, images[:2].to(device))
    parameters = [tensor for tensor in layers.tensors if tensor.requires_grad]
    optimiser = torch.optim.AdamW(parameters, RATE, weight_decay=DECAY, fused=True)

    def loss_of(x: Any, answers: Any) -> Any:
        return F.cross_entropy(network.build(layers, x), answers)

    forward = freshly_compiled(loss_of) if compiled else loss_of

    def step() -> float:
        layers.taken = 0
        loss = forward(images.to(device), labels.to(device))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, CLIP)
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return step
