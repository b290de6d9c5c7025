"""Each way of installing gives a package that works outside the checkout."""

import shutil
import subprocess

import pytest

from tests.support.processes import ROOT, python, script

# These tests are about which files arrive, so one unoptimised set of kernels will do.
QUICK_BUILD = {"PYTENSOR_OPS_BUILD_ISAS": "baseline", "PYTENSOR_OPS_CXXFLAGS": "-O0"}
UNTRACKED = shutil.ignore_patterns(".*", "build", "dist", "*.tar.gz", "*.egg-info", "*.so")
PIP = ["-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def from_git(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Test"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


def wheel_from_sdist(source):
    python("-m", "build", "--no-isolation", cwd=source, **QUICK_BUILD)
    [wheel] = (source / "dist").glob("*.whl")  # It was built from the sdist.
    return wheel


@pytest.mark.cuda
def test_installed_package(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=UNTRACKED)
    shutil.copy(ROOT / ".gitignore", source)
    python(*PIP, "--target", tmp_path / "git", from_git(source), cwd=tmp_path, **QUICK_BUILD)
    wheel = wheel_from_sdist(source)
    python(*PIP, "--target", tmp_path / "wheel", wheel, cwd=tmp_path)
    shutil.rmtree(source)
    check_installed(tmp_path / "git", [])
    check_installed(tmp_path / "wheel", ["cuda_ops"])


def check_installed(site, tags):
    use = f"""
        import numpy as np, pytensor, pytensor.tensor as pt, pytensor_ops as po
        from pytensor.compile.mode import get_mode
        from pytensor_ops._native.library import core

        class Twice(po.KernelOp):
            signature = "x() -> y()"
            body = "y() = 2 * x();"

        x = pt.tensor3()
        y = Twice()(po.conv1d(x, np.ones((1, 1, 2))))
        print(po.__file__, *po.runtime_info()["available_isas"])
        for name in ("NUMBA", "CVM"):
            mode = get_mode(name).including(*{tags})
            print(*pytensor.function([x], y, mode=mode)([[[1.0, 2, 4]]]).ravel())
        print(core.po_cuda_launch_count())
    """
    # With a cache of its own, so that the body is compiled from the installed headers.
    flags = f"base_compiledir={site}-cache,gcc__cxxflags=-O0"
    own = {"PYTHONPATH": str(site), "PYTENSOR_OPS_ISA": "", "PYTENSOR_FLAGS": flags}
    lines = script(use, cwd=site.parent, **own).splitlines()
    assert lines == [
        f"{site}/pytensor_ops/__init__.py baseline",
        "6.0 12.0",
        "6.0 12.0",
        str(4 * len(tags)),
    ]
