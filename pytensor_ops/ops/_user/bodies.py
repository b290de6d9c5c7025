"""Makes a user's body known to the native library, which calls it by its key."""

import ctypes
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytensor

from pytensor_ops._native import disk_cache, library
from pytensor_ops.ops._user import source
from pytensor_ops.ops._user.origins import Texts
from pytensor_ops.ops._user.source import Recipe

_FLAGS = "-std=c++17 -shared -fPIC -fvisibility=hidden -fno-math-errno -fwrapv -w".split()  # noqa: SIM905
_ISA_FLAGS = {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx2", "-mfma"]}
_NO_COMPILER = (
    "{owner}: a KernelOp needs a C++ compiler the first time that it runs on the CPU, but "
    "'{command}' cannot be run. Install one: `apt install g++` on Debian or Ubuntu, "
    "`xcode-select --install` on macOS, or `conda install cxx-compiler`. The variable CXX can "
    "name another."
)

_loaded: set[str] = set()
# The GPU's code is compiled at its first launch, when the card is known: see cuda/_kernels.py.
for_gpu: dict[str, tuple[Recipe, Texts]] = {}


def _compile(text: str, flags: list[str], texts: Texts) -> bytes:
    compiler = shlex.split(os.environ.get("CXX") or pytensor.config.cxx or "c++")
    with tempfile.TemporaryDirectory() as folder:
        command = [*compiler, *flags, f"-I{library.INCLUDE}", "-xc++", "-", "-o", "body.so"]
        try:
            done = subprocess.run(
                command,
                input=text,
                cwd=folder,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            raise RuntimeError(
                _NO_COMPILER.format(owner=texts.owner, command=compiler[0])
            ) from error
        if done.returncode:
            raise RuntimeError(texts.explain(done.stderr, "CPU"))
        return Path(folder, "body.so").read_bytes()


def load_for_cpu(recipe: Recipe, texts: Texts) -> None:
    if (key := source.key_of(recipe)) in _loaded:
        return
    text = source.for_cpu(recipe, texts)
    flags = [*_FLAGS, "-O1" if recipe.checked else "-O3", *_ISA_FLAGS.get(library.isa, [])]
    depends = (
        source.with_headers(text),
        flags,
        platform.system(),
        platform.machine(),
        platform.libc_ver(),
    )
    content = disk_cache.fetch("pytensor_ops_bodies", depends, lambda: _compile(text, flags, texts))
    # From a copy, so that no other process can change the file while it is mapped. PyTensor's own
    # folder allows code to run, where the system's temporary one may not.
    with tempfile.NamedTemporaryFile(
        dir=pytensor.config.base_compiledir, prefix=key, suffix=".so"
    ) as file:
        file.write(content)
        file.flush()
        try:
            solve = ctypes.CDLL(file.name, os.RTLD_NOW).po_solve
        except OSError as error:  # Such as a function that is declared and never defined.
            raise RuntimeError(texts.explain(str(error), "CPU")) from None
    library.core.po_add_body(key.encode(), ctypes.cast(solve, ctypes.c_void_p))
    _loaded.add(key)
