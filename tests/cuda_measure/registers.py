"""The registers of many threads at once, read and written by an operand's text."""

import re
from collections.abc import Mapping
from functools import cache

import numpy as np

from tests.cuda_measure.sass import NotMeasured

WARP = 32
Lanes = np.ndarray  # A value for each thread.


def is_predicate(operand: str) -> bool:
    return operand.lstrip("!U")[0] == "P" and operand != "PR"


@cache
def _parts(operand: str) -> tuple[str, str]:
    """The signs before an operand (-, ~ and |), and the rest. A number keeps its own sign."""
    if re.match(r"[-+]?(\d|INF|[QS]NAN)", operand):
        return "", operand
    name = operand.lstrip("-~|")
    return operand[: -len(name)], name.rstrip("|")


@cache
def following(register: str, step: int = 1) -> str:
    return re.sub(r"\d+", lambda number: str(int(number[0]) + step), register)


class Registers:
    """Uniform registers are kept for each thread too, since a warp's threads agree on them."""

    def __init__(self, count: int, constants: Mapping[int, bytes]) -> None:
        self.count, self.constants = count, constants
        self.zero, self.true = np.zeros(count, np.uint32), np.ones(count, bool)
        self.false = ~self.true
        self.values: dict[str, Lanes] = {"PT": self.true, "UPT": self.true}
        # The threads that the present instruction acts on.
        self.active = self.true

    def predicate(self, operand: str) -> Lanes:
        if operand[0] == "!":
            return ~self.predicate(operand[1:])
        return self.values.get(operand, self.false)

    def constant(self, operand: str, word: int = 0) -> Lanes:
        bank, _, offset = operand[2:].partition("]")
        data = np.frombuffer(self.constants[int(bank, 16)] + bytes(8), np.uint8)
        at = np.where(self.active, self.address(offset), 0) + 4 * word
        return np.ndarray(len(data) - 3, np.uint32, data, strides=1)[at]

    def _bits(self, name: str, word: int = 0) -> Lanes:
        if name[0] in "RU":
            return self.values.get(following(name) if word else name, self.zero)
        if name[0] == "c":
            if "R" in name:
                return self.constant(name, word)
            # Remembered, since the parameters are read over and over.
            if (key := f"{name}{word}") not in self.values:
                self.values[key] = self.constant(name, word)[self.active.argmax()] + self.zero
            return self.values[key]
        if name.startswith("SR"):
            if name not in self.values:
                raise NotMeasured(f"unknown register {name}")
            return self.values[name]
        return np.full(self.count, int(name, 16) >> 32 * word & 0xFFFFFFFF, np.uint32)

    def word(self, operand: str) -> Lanes:
        signs, name = _parts(operand)
        bits = self._bits(name)
        return -bits if signs == "-" else ~bits if signs == "~" else bits

    def integer(self, operand: str, signed: bool = False) -> Lanes:
        """A word, widened to 64 bits."""
        return self.word(operand).view(np.int32 if signed else np.uint32).astype(np.int64)

    def pair(self, operand: str) -> Lanes:
        signs, name = _parts(operand)
        bits = self._bits(name, 1).astype(np.int64) << 32 | self._bits(name)
        return -bits if signs == "-" else ~bits if signs == "~" else bits

    def real(self, operand: str, double: bool = False) -> Lanes:
        signs, name = _parts(operand)
        kind = np.float64 if double else np.float32
        if name[0] not in "RUc":
            return np.full(self.count, float(re.sub("[QS]NAN", "NAN", name)), kind)
        value = (self.pair(name) if double else self._bits(name)).view(kind)
        value = abs(value) if "|" in signs else value
        return -value if "-" in signs else value

    def address(self, operand: str) -> Lanes:
        """The sum in an operand's last brackets, such as [R2.64+UR4+0x10]."""
        total = np.zeros(self.count, np.int64)
        for term in operand[operand.rindex("[") + 1 : -1].split("+"):
            name, _, form = term.partition(".")
            if form == "64" or (name[0] == "U" and ".U32" in operand):
                total += self.pair(name)
            else:
                total += self.integer(name, form != "U32") * (
                    int(form[1:]) if form[:1] == "X" else 1
                )
        return total

    def set(self, name: str, value: Lanes) -> None:
        """A predicate takes booleans. A register takes a float32's bits, or an integer's lowest."""
        if name[-1] in "TZ":
            return
        if is_predicate(name):
            old = self.predicate(name)
        else:
            old = self.values.get(name, self.zero)
            value = value.view(np.uint32) if value.dtype == np.float32 else value.astype(np.uint32)
        self.values[name] = value if self.active is self.true else np.where(self.active, value, old)

    def set_pair(self, name: str, value: Lanes) -> None:
        bits = value.view(np.int64)
        self.set(name, bits)
        self.set(following(name), bits >> 32)

    def set_real(self, name: str, value: Lanes) -> None:
        (self.set_pair if value.dtype == np.float64 else self.set)(name, value)
