"""`python -m pytensor_ops.theano script.py [arguments]` runs an old script after `install`."""

import runpy
import sys
from pathlib import Path

from pytensor_ops.theano import install

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: python -m pytensor_ops.theano script.py [arguments]")
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    install()
    runpy.run_path(sys.argv[0], run_name="__main__")
