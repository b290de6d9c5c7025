"""The notebooks' downloads. Each is cached, and checked against its SHA-256."""

import gzip
import json
import os
import zlib
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

# `run.py --short` sets this, and the notebooks then do a fraction of their work.
SHORT = os.environ.get("NOTEBOOKS_SHORT") == "1"

_DEBIANS_FOLDER = "/usr/share/datasets/fashion-mnist"
_FASHION_URL = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/"
# Of the unpacked files, since Debian packs them anew.
_FASHION = {
    "train-images-idx3-ubyte.gz": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte.gz": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte.gz": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte.gz": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


def _checked(path: Path, digest: str) -> bytes:
    content = path.read_bytes()
    try:
        content = gzip.decompress(content) if path.suffix == ".gz" else content
    except (EOFError, OSError, zlib.error):
        content = b""
    if sha256(content).hexdigest() != digest:
        raise RuntimeError(f"{path} is not the expected file. Delete it, and run the cell again.")
    return content


def _fashion_file(name: str) -> Path:
    folder = Path(os.environ.get("FASHION_MNIST", _DEBIANS_FOLDER))
    if (folder / name).exists():
        return folder / name
    import pooch

    pooch.get_logger().setLevel("WARNING")
    try:
        return Path(pooch.retrieve(_FASHION_URL + name, None, name))
    except (OSError, ValueError) as error:
        raise RuntimeError(
            f"cannot download {name} ({error}). Install Debian's dataset-fashion-mnist, or put the "
            f"four files from {_FASHION_URL} in a folder and set FASHION_MNIST to it."
        ) from error


def fashion_mnist() -> list[np.ndarray]:
    """The training images and labels, then the test ones. By Zalando Research, under MIT."""
    arrays = []
    for name, digest in _FASHION.items():
        raw = np.frombuffer(_checked(_fashion_file(name), digest), "uint8")
        arrays.append(raw[16:].reshape(-1, 1, 28, 28) if "images" in name else raw[8:].astype(int))
    return arrays


def _from_hugging_face(repository: str, name: str, digest: str) -> bytes:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import logging

    logging.set_verbosity_error()  # It would ask for a token, which public files do not need.
    try:
        return _checked(Path(hf_hub_download(repository, name)), digest)
    except OSError as error:
        raise RuntimeError(
            f"cannot download {name} of {repository} ({error}). Check the network, or run "
            f"`hf download {repository} {name}` elsewhere and copy ~/.cache/huggingface here."
        ) from error


def resnet18() -> dict[str, np.ndarray]:
    """timm's weights by name, under Apache-2.0. ImageNet's terms may apply to them too."""
    from safetensors.numpy import load

    digest = "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"
    return load(_from_hugging_face("timm/resnet18.a1_in1k", "model.safetensors", digest))


def dinov2_small() -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Meta AI's configuration, and its weights by name, under Apache-2.0."""
    from safetensors.numpy import load

    digests = {
        "config.json": "1809f83e3bdb1609a501a610ad4a742f4fd8ae44d72ca4aa0df52d1f2ac8628d",
        "model.safetensors": "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    }
    config, weights = (_from_hugging_face("facebook/dinov2-small", *e) for e in digests.items())
    return json.loads(config), load(weights)


def imagenet_classes() -> list[str]:
    digest = "a1be0f56d516d0b55f9844ce0fbfe5fb359195cba6c6c102d41ae6c202c84d5e"
    names = json.loads(_from_hugging_face("microsoft/resnet-50", "config.json", digest))["id2label"]
    return [names[str(i)].split(",")[0] for i in range(1000)]
