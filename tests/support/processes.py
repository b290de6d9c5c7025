"""Running Python in a fresh process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd=ROOT, status=0, **environment):
    """The standard output, or with a non-zero `status` the standard error."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def script(source, **options):
    return python("-c", textwrap.dedent(source), **options)
