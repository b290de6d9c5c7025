"""The shapes that `make bench` times."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Workload:
    name: str
    family: str
    shape: tuple[int, ...]
    # The filter's shape, the pooling window, the LRN size or the patch's shape.
    size: Any
    options: dict[str, Any] = field(default_factory=dict)


def conv(name: str, x: tuple[int, ...], w: tuple[int, ...], **options: int) -> Workload:
    return Workload(name, "convolution", x, w, options)


def pool(name: str, x: tuple[int, ...], window: int, **options: int) -> Workload:
    return Workload(name, "max pool", x, window, options)


def lrn(name: str, x: tuple[int, ...], size: int, **options: float) -> Workload:
    return Workload(name, "LRN", x, size, options)


def crop(name: str, x: tuple[int, ...], patch: tuple[int, ...]) -> Workload:
    return Workload(name, "cropper", x, patch)


STANDARD = [
    conv("alexnet1", (32, 3, 227, 227), (96, 3, 11, 11), stride=4),
    conv("alexnet2", (32, 96, 27, 27), (256, 48, 5, 5), padding=2, groups=2),
    conv("alexnet3", (32, 256, 13, 13), (384, 256, 3, 3), padding=1),
    conv("resnet3x3", (16, 64, 56, 56), (64, 64, 3, 3), padding=1),
    conv("resnet1x1", (16, 256, 56, 56), (64, 256, 1, 1)),
    conv("strided", (16, 128, 28, 28), (256, 128, 3, 3), stride=2, padding=1),
    conv("depthwise", (16, 144, 56, 56), (144, 1, 3, 3), padding=1, groups=144),
    conv("lenet1", (64, 1, 28, 28), (20, 1, 5, 5)),
    conv("lenet2", (64, 20, 12, 12), (50, 20, 5, 5)),
    conv("conv1d", (32, 64, 1024), (64, 64, 9), padding=4),
    conv("conv3d", (4, 16, 16, 32, 32), (32, 16, 3, 3, 3), padding=1),
    pool("pool3s2", (32, 96, 55, 55), 3, stride=2),
    pool("pool2s2", (16, 64, 112, 112), 2, stride=2),
    pool("pool3s1", (16, 192, 28, 28), 3, stride=1, padding=1),
    lrn("lrn1", (32, 96, 55, 55), 5),
    lrn("lrn2", (32, 256, 27, 27), 5),
    crop("crop_digits", (128, 1, 60, 60), (12, 12)),
    crop("crop_photo", (32, 3, 512, 512), (32, 32)),
    crop("crop_video", (8, 3, 32, 128, 128), (8, 16, 16)),
]

# Awkward ones: small maps, batch 1, few channels, large filters.
OTHER = [
    conv("stem7x7", (8, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
    conv("cifar_in", (64, 3, 32, 32), (32, 3, 3, 3), padding=1),
    conv("deep7x7", (16, 512, 7, 7), (512, 512, 3, 3), padding=1),
    conv("deep4x4", (64, 256, 4, 4), (256, 256, 3, 3), padding=1),
    conv("deep_one", (1, 256, 14, 14), (256, 256, 3, 3), padding=1),
    conv("expand1x1", (16, 256, 14, 14), (1024, 256, 1, 1)),
    conv("thin1x1", (16, 24, 56, 56), (144, 24, 1, 1)),
    conv("skip1x1", (16, 128, 28, 28), (256, 128, 1, 1), stride=2),
    conv("dilated", (4, 128, 33, 33), (128, 128, 3, 3), padding=4, dilation=4),
    conv("grouped", (16, 128, 28, 28), (128, 4, 3, 3), padding=1, groups=32),
    conv("depth7x7", (32, 576, 7, 7), (576, 1, 5, 5), padding=2, groups=576),
    conv("depth_s2", (16, 96, 56, 56), (96, 1, 3, 3), stride=2, padding=1, groups=96),
    conv("to_rgb", (4, 64, 96, 96), (3, 64, 3, 3), padding=1),
    conv("narrow", (32, 8, 40, 40), (12, 8, 3, 3)),
    conv("blur", (1, 1, 512, 512), (1, 1, 9, 9), padding=4),
    conv("blur31", (1, 1, 512, 512), (1, 1, 31, 31), padding=15),
    conv("audio", (8, 1, 16000), (32, 1, 64), stride=4),
    conv("patches", (8, 3, 128, 128), (192, 3, 16, 16), stride=16),
    pool("pool_stem", (8, 64, 112, 112), 3, stride=2, padding=1),
    pool("pool_small", (64, 256, 8, 8), 2, stride=2),
    pool("pool_lenet", (64, 20, 24, 24), 2, stride=2),
    pool("pool_spp", (8, 256, 20, 20), 5, stride=1, padding=2),
    pool("pool_image", (1, 1, 1024, 1024), 3, stride=2),
    pool("pool1d", (32, 64, 2048), 4, stride=4),
    pool("pool_global", (1, 1, 2048, 2048), 2048, stride=2048),
    pool("pool_long", (1, 1, 4000000), 4000, stride=4000),
    pool("pool3d", (4, 32, 16, 32, 32), 2, stride=2),
    lrn("lrn_small", (64, 64, 8, 8), 5),
    lrn("lrn_wide", (8, 192, 28, 28), 9, beta=0.6),
    lrn("lrn_image", (2, 16, 256, 256), 3),
    lrn("lrn_flat", (512, 384, 1), 5),
    crop("crop_maps", (32, 64, 28, 28), (7, 7)),
    crop("crop_large", (8, 3, 256, 256), (96, 96)),
    crop("crop_tiny", (64, 1, 28, 28), (8, 8)),
    crop("crop_signal", (64, 4, 4096), (128,)),
]
