"""Each way of installing gives a package that works outside the checkout."""

import shutil
import subprocess
import tarfile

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


def wheel_from_sdist(source, build):
    python("-m", "build", "--no-isolation", cwd=source, **build)
    [sdist], [wheel] = ((source / "dist").glob(kind) for kind in ("*.tar.gz", "*.whl"))
    # This build compiles little, so a missing header would not show in it.
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    for folder in ("common_src", "cpu_src", "cuda_src"):
        assert {str(path.relative_to(source)) for path in (source / folder).rglob("*.*")} <= packed
    return wheel


@pytest.mark.cuda
def test_installed_package(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=UNTRACKED)
    shutil.copy(ROOT / ".gitignore", source)
    # The sdist's files are older than the objects that the first route leaves, so it reuses them.
    build = QUICK_BUILD | {"PYTENSOR_OPS_OBJECTS": str(tmp_path / "objects")}
    python(*PIP, "--target", tmp_path / "git", from_git(source), cwd=tmp_path, **build)
    wheel = wheel_from_sdist(source, build)
    python(*PIP, "--target", tmp_path / "wheel", wheel, cwd=tmp_path)
    shutil.rmtree(source)
    check_installed(tmp_path / "git", [])
    check_installed(tmp_path / "wheel", ["cuda_ops"])


def check_installed(site, tags):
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
    lines = script(use, cwd=site.parent, PYTHONPATH=str(site), PYTENSOR_OPS_ISA="").splitlines()
    assert lines == [
        f"{site}/pytensor_ops/__init__.py baseline",
        "3.0 6.0",
        "3.0 6.0",
        str(2 * len(tags)),
    ]
