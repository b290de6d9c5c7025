"""`make gpu-kit`: packs the built package, its tests and a few wheels for an offline machine."""

import argparse
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from pathlib import Path

from tests.support.processes import ROOT

FOLDERS = ["benchmarks", "docs", "examples", "pytensor_ops", "tests"]


def left_out(folder, names):
    """Pictures, caches, and libraries that were built for another Python."""
    own = sysconfig.get_config_var("EXT_SUFFIX")
    return [n for n in names if n.endswith((".png", "__pycache__", ".so")) and not n.endswith(own)]


def pack(archive, cuda):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    with tempfile.TemporaryDirectory() as work:
        kit = Path(work, "gpu-kit")
        for folder in FOLDERS:
            shutil.copytree(ROOT / folder, kit / folder, ignore=left_out)
        for file in ("LICENSE", "README.md", "pyproject.toml", "tests/gpu_check/run"):
            shutil.copy(ROOT / file, kit)
        wheels = kit / "wheels"
        download = ["pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", "-d", wheels]
        for command in (
            [*download, *project["optional-dependencies"]["gpu-kit"]],
            ["pytensor_ops.cuda.build_pycuda", "--cuda", cuda, "--wheel-dir", wheels],
        ):
            subprocess.run([sys.executable, "-m", *command], check=True)
        shutil.move(shutil.make_archive(str(kit), "gztar", work, kit.name), archive)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--cuda", choices=["12", "13"], default="13")
    options = parser.parse_args()
    pack(options.archive, options.cuda)
    print(f"{options.archive}: {options.archive.stat().st_size / 1e6:.1f} MB")
