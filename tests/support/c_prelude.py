"""A precompiled header for the C linker, which otherwise spends half its time in NumPy's headers.

It could hide an include that our `c_code` lacks, so tests/integration/test_install.py goes without.
"""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from tests.support.processes import ROOT

HEADER = Path(__file__).with_suffix(".h")
FOLDER = ROOT / "build/pytensor" / f"prelude-{sys.implementation.cache_tag}-{version('numpy')}"
FLAG = f"-include{HEADER.name}"
# The compiler takes the precompiled file if that fits its flags, and otherwise the text.
ENVIRONMENT = {"CPLUS_INCLUDE_PATH": f"{FOLDER}{os.pathsep}{HEADER.parent}"}


def precompile():
    import pytensor
    from pytensor.link.c.cmodule import GCC_compiler, std_include_dirs

    if not (target := FOLDER / f"{HEADER.name}.gch").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        flags = [flag for flag in GCC_compiler.compile_args() if flag != FLAG]
        flags += ["-fno-math-errno", *(f"-I{folder}" for folder in std_include_dirs())]
        draft = target.with_suffix(f".{os.getpid()}")
        command = [pytensor.config.cxx, *flags, "-xc++-header", HEADER, "-o", draft]
        subprocess.run(command, check=True)
        draft.replace(target)
