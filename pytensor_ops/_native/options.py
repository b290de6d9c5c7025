"""Packs an Op's options as the po_option records of abi.h."""

import struct
from collections.abc import Mapping, Sequence
from numbers import Integral, Real

Value = int | float | str | None
Options = Mapping[str, Value | Sequence[Value]]

_TEXT_BYTES = 32
_HEAD = struct.Struct(f"{_TEXT_BYTES}sqq")
RECORD_BYTES = _HEAD.size + _TEXT_BYTES


def _text(text: str) -> bytes:
    if len(encoded := text.encode()) >= _TEXT_BYTES:
        raise ValueError(
            f"an option's name or text must be under {_TEXT_BYTES} bytes, got {text!r}"
        )
    return encoded


def _record(name: str, count: int, value: Value) -> bytes:
    if value is None or isinstance(value, str):
        kind, content = "s", _text("none" if value is None else value)
    elif isinstance(value, Integral):
        kind, content = "i", struct.pack("q", value)
    elif isinstance(value, Real):
        kind, content = "f", struct.pack("d", value)
    else:
        raise TypeError(
            f"the option {name!r} must be a number, a text or a flat tuple of them, but holds "
            f"{value!r}. Override the Op's `options` to give it another form."
        )
    return _HEAD.pack(_text(name), ord(kind), count) + content.ljust(_TEXT_BYTES, b"\0")


def pack(options: Options) -> bytes:
    """None becomes the text "none"."""
    records = []
    for name, given in options.items():
        values = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
        records += [_record(name, len(values), value) for value in values or [0]]
    return b"".join(records)
