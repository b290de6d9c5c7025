"""Each way of installing gives a package that works outside the checkout."""

import shutil
import subprocess

import pytest

from tests.processes import ROOT, python, script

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
    [wheel] = (source / "dist").glob("*.whl")
    return wheel


@pytest.mark.parametrize(
    ("route", "tags"),
    [(from_git, []), pytest.param(wheel_from_sdist, ["cuda_ops"], marks=pytest.mark.cuda)],
)
def test_installed_package(route, tags, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=UNTRACKED)
    shutil.copy(ROOT / ".gitignore", source)
    python(*PIP, "--target", site, route(source), cwd=tmp_path, **QUICK_BUILD)
    shutil.rmtree(source)
    use = f"""
        import numpy as np, pytensor, pytensor.tensor as pt, pytensor_ops as po
        from pytensor.compile.mode import get_mode
        from pytensor_ops.cuda._kernels import all_kernels
        x = pt.tensor3()
        y = po.conv1d(x, np.ones((1, 1, 2)))
        print(po.__file__, *po.runtime_info()["available_isas"])
        for name in ("NUMBA", "CVM"):
            mode = get_mode(name).including(*{tags})
            print(*pytensor.function([x], y, mode=mode)([[[1.0, 2, 4]]]).ravel())
        print(sum(kernel.launches for kernel in all_kernels()))
    """
    lines = script(use, cwd=tmp_path, PYTHONPATH=str(site), PYTENSOR_OPS_ISA="").splitlines()
    assert lines == [
        f"{site}/pytensor_ops/__init__.py baseline",
        "3.0 6.0",
        "3.0 6.0",
        str(2 * len(tags)),
    ]
