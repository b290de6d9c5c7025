"""A cubin's machine code, as nvdisasm prints it."""

import re
import struct
import subprocess
import tempfile
from functools import cache
from importlib.metadata import distribution
from typing import NamedTuple

INSTRUCTION_BYTES = 16
_LINE = re.compile(r"\s*/\*([0-9a-f]+)\*/\s+(?:@(\S+)\s+)?([\w.]+)\s*(.*?)\s*(?:\(\*.*\*\))?\s*;")


class NotMeasured(Exception):
    """The interpreter cannot follow a kernel."""


class Instruction(NamedTuple):
    guard: str  # The predicate that it runs under, if any.
    opcode: str
    modifiers: list[str]
    operands: list[str]


class Code(NamedTuple):
    instructions: dict[int, Instruction]  # By address.
    labels: dict[str, int]
    constants: dict[int, bytes]  # By bank.


def _constant_banks(image: bytes, symbol: str) -> dict[int, bytes]:
    """The ELF sections named .nv.constant<bank>, which all kernels share, or that and .<symbol>."""
    table, size, count, names = struct.unpack_from("<40xQ10xHHH", image)
    sections = [struct.unpack_from("<I20xQQ", image, table + k * size) for k in range(count)]
    pattern, first_name = (
        re.compile(rf"\.nv\.constant(\d+)(\.{symbol})?\0".encode()),
        sections[names][1],
    )
    return {
        int(found[1]): image[start : start + length]
        for name, start, length in sections
        if (found := pattern.match(image, first_name + name))
    }


@cache
def disassemble(image: bytes, symbol: str) -> Code:
    tool = next(f for f in distribution("nvidia-cuda-nvdisasm").files or [] if f.name == "nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        file.write(image)
        file.flush()
        text = subprocess.check_output([tool.locate(), "--print-code", file.name], text=True)
    code = Code({}, {}, _constant_banks(image, symbol))
    section = text.partition(f"\n.text.{symbol}:\n")[2].partition("\n//--")[0]
    for line in section.splitlines():
        if line.endswith(":"):
            code.labels[f"`({line[:-1].strip()})"] = len(code.instructions) * INSTRUCTION_BYTES
        elif found := _LINE.match(line):
            address, guard, name, rest = found.groups("")
            opcode, *modifiers = name.split(".")
            operands = rest.replace(".reuse", "").replace(",", " ").split()
            code.instructions[int(address, 16)] = Instruction(guard, opcode, modifiers, operands)
    return code
