"""Blurs a large image in overlapping tiles, on the workers of a Dask cluster.

A compiled function is pickled like any other, so workers need only have this package installed.
"""

import sys
from typing import Any

import dask.array as da
import numpy as np
import pytensor
import pytensor.tensor as pt
from dask.distributed import Client, LocalCluster

import pytensor_ops as po

RADIUS = 7


def compile_blur() -> Any:
    taps = np.exp(-0.5 * (np.arange(-RADIUS, RADIUS + 1) / 3) ** 2)
    kernel = (np.outer(taps, taps) / taps.sum() ** 2).astype("float32")
    image = pt.matrix(dtype="float32")
    blurred = po.conv2d(image[None, None], kernel[None, None], padding="same")
    return pytensor.function([image], blurred[0, 0])


def blur_in_tiles(client: Client, blur: Any, image: da.Array) -> np.ndarray:
    # Each tile borrows a margin from its neighbours, or zeros at the image's edge.
    tiles = image.map_overlap(blur, depth=RADIUS, boundary=0, meta=image._meta)
    return client.compute(tiles).result()


def main(size: int = 4096, tile: int = 1024) -> None:
    blur = compile_blur()
    image = np.random.default_rng(0).random((size, size), "float32")
    # One thread to a worker: a compiled function holds its arguments, so calls cannot overlap.
    options = dict(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        result = blur_in_tiles(client, blur, da.from_array(image, chunks=tile))
    print(f"largest difference from one call: {np.abs(result - blur(image)).max():.1e}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
