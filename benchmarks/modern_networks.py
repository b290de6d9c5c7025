"""Four networks of today's kind, written once for PyTensor and for PyTorch.

Each is a function of a `Layers` object and the images: see modern_layers.py and modern_torch.py.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


def resnet(f: Any, x: Any) -> Any:
    """ResNet-18 in its CIFAR form."""
    return _residual_blocks(f, f.relu(f.batch_norm(f.conv(x, 64, 3))), 10)


def imagenet_resnet(f: Any, x: Any) -> Any:
    return _residual_blocks(f, f.max_pool(f.relu(f.batch_norm(f.conv(x, 64, 7, 2))), 3), 1000)


def _residual_blocks(f: Any, x: Any, classes: int) -> Any:
    for width, stride in [(w, s) for w in (64, 128, 256, 512) for s in (1 + (w > 64), 1)]:
        y = f.relu(f.batch_norm(f.conv(x, width, 3, stride)))
        y = f.batch_norm(f.conv(y, width, 3))
        x = f.relu(y + (x if stride == 1 else f.batch_norm(f.conv(x, width, 1, stride))))
    return f.dense(x.mean((2, 3)), classes)


def _inverted_residual(f: Any, x: Any, expansion: int, width: int, stride: int) -> Any:
    given = f.shape(x)[1]
    wide = given * expansion
    y = f.silu(f.batch_norm(f.conv(x, wide, 1))) if expansion > 1 else x
    y = f.silu(f.batch_norm(f.conv(y, wide, 3, stride, groups=wide)))
    gate = f.sigmoid(f.dense(f.silu(f.dense(y.mean((2, 3)), given // 4)), wide))
    y = f.batch_norm(f.conv(y * gate[:, :, None, None], width, 1))
    return x + y if stride == 1 and width == given else y


def mobilenet(f: Any, x: Any) -> Any:
    """MobileNetV2's 17 blocks, with SiLU and squeeze-and-excitation."""
    x = _inverted_residual(f, f.silu(f.batch_norm(f.conv(x, 32, 3, 2))), 1, 16, 1)
    stages = [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for width, blocks, stride in stages:
        for block in range(blocks):
            x = _inverted_residual(f, x, 6, width, 1 if block else stride)
    return f.dense(f.silu(f.batch_norm(f.conv(x, 1280, 1))).mean((2, 3)), 10)


def unet(f: Any, x: Any) -> Any:
    def block(x: Any, width: int) -> Any:
        for _ in range(2):
            x = f.silu(f.group_norm(f.conv(f.reflect(x), width, 3, padding=0), 8))
        return x

    skips = []
    for width in (32, 64):
        skips.append(block(x, width))
        x = f.max_pool(skips[-1])
    x = block(x, 128)
    for width in (64, 32):
        x = block(f.concatenate([f.double(x), skips.pop()], 1), width)
    return f.conv(x, 10, 1)


def vit(f: Any, x: Any) -> Any:
    x = f.conv(x, 192, 4, 4, padding=0)
    batch, width, rows, columns = f.shape(x)
    tokens = rows * columns
    x = x.reshape((batch, width, tokens)).swapaxes(1, 2) + f.random((tokens, width), 0.02)
    for _ in range(4):
        y = f.layer_norm(x)
        q, k, v = (f.dense(y, width).reshape((batch, tokens, 3, -1)).swapaxes(1, 2) for _ in "qkv")
        x = x + f.dense(f.attention(q, k, v).swapaxes(1, 2).reshape((batch, tokens, width)), width)
        x = x + f.dense(f.gelu(f.dense(f.layer_norm(x), 4 * width)), width)
    return f.dense(f.layer_norm(x).mean(1), 10)


class Network(NamedTuple):
    build: Callable[[Any, Any], Any]
    images: tuple[int, ...]
    labels: tuple[int, ...] = ()


NETWORKS = {
    "ResNet-18": Network(resnet, (32, 3, 32, 32), (32,)),
    "MobileNet": Network(mobilenet, (32, 3, 96, 96), (32,)),
    "U-Net": Network(unet, (8, 3, 64, 64), (8, 64, 64)),
    "ViT": Network(vit, (32, 3, 32, 32), (32,)),
}

FOR_INFERENCE = {
    "ResNet-18": Network(imagenet_resnet, (1, 3, 224, 224)),
    "MobileNet": Network(mobilenet, (1, 3, 224, 224)),
    "U-Net": Network(unet, (1, 3, 64, 64)),
    "ViT": Network(vit, (1, 3, 32, 32)),
}
