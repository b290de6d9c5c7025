"""From git through an sdist to a wheel, which must work outside the checkout."""

import shutil
import subprocess
import tarfile

import pytest

from tests.support.processes import ROOT, python, script

# This test is about which files arrive, so one unoptimised set of kernels will do.
QUICK_BUILD = {"PYTENSOR_OPS_BUILD_ISAS": "baseline", "PYTENSOR_OPS_CXXFLAGS": "-O0"}
UNTRACKED = shutil.ignore_patterns(".*", "build", "dist", "*.tar.gz", "*.egg-info", "*.so")
PIP = ["-m", "pip", "install", "--no-deps", "--no-index", "--no-cache-dir"]


def tracked_copy(tmp_path):
    """The files that a git URL would give pip, and no others."""
    source, clone = tmp_path / "source", tmp_path / "clone"
    shutil.copytree(ROOT, source, ignore=UNTRACKED)
    shutil.copy(ROOT / ".gitignore", source)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    commit = [*identity, "commit", "--no-gpg-sign", "-m", "Test"]
    for command in (["init"], ["add", "."], commit, ["clone", ".", clone]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    shutil.rmtree(source)
    return clone


@pytest.mark.cuda
def test_installed_package(tmp_path):
    clone = tracked_copy(tmp_path)
    # This builds an sdist, and the wheel from that.
    python("-m", "build", "--no-isolation", cwd=clone, **QUICK_BUILD)
    [sdist], [wheel] = ((clone / "dist").glob(kind) for kind in ("*.tar.gz", "*.whl"))
    # Some CUDA files are only compiled at run time, so the build would not miss them.
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    for folder in ("common_src", "cpu_src", "cuda_src"):
        assert {str(path.relative_to(clone)) for path in (clone / folder).rglob("*.*")} <= packed
    python(*PIP, "--target", tmp_path / "site", wheel, cwd=tmp_path)
    shutil.rmtree(clone)
    check_installed(tmp_path / "site", [])
    check_installed(tmp_path / "site", ["cuda_ops"])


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
