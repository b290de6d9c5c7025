"""The "NATIVE" mode, which runs a whole function on our CPU threads and compiles nothing."""

from pytensor_ops.native._mode import mode

__all__ = ["mode"]
