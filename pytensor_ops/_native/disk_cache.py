"""Keeps compiled code on disk, in PyTensor's folder, where many processes may want it at once."""

import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

import pytensor

_DIGEST_BYTES = sha256().digest_size
_logger = logging.getLogger("pytensor_ops")


def fetch(folder: str, depends: object, compile: Callable[[], bytes]) -> bytes:
    """What `compile` gives, or gave before for `depends`, which is told apart by its `repr`."""
    path = Path(pytensor.config.base_compiledir, folder, sha256(repr(depends).encode()).hexdigest())
    if (content := _load(path)) is None:
        _store(path, content := compile())
    return content


def _digest(path: Path, content: bytes) -> bytes:
    return sha256(path.name.encode() + content).digest()


def _load(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    if stored[:_DIGEST_BYTES] == _digest(path, content := stored[_DIGEST_BYTES:]):
        return content
    _logger.warning("%s is corrupt, so its kernel is compiled again", path)
    return None


def _store(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Other processes must see the whole file or none.
        descriptor, draft = tempfile.mkstemp(dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(path, content) + content)
            os.replace(draft, path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)
    except OSError as error:
        _warn_unwritable(path.parent, error.strerror)


@cache
def _warn_unwritable(folder: Path, reason: str) -> None:
    _logger.warning(
        "cannot write to %s (%s), so each process compiles the kernels again", folder, reason
    )
