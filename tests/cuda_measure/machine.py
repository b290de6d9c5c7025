"""Steps a few of a launch's blocks through the machine code, all their threads at once."""

import struct
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from tests.cuda_measure.arithmetic import OPERATIONS
from tests.cuda_measure.registers import WARP, Lanes, Registers, following
from tests.cuda_measure.sass import INSTRUCTION_BYTES, Code, Instruction, NotMeasured
from tests.cuda_measure.traffic import Traffic

# Where sm_90 has these in constant bank 0.
STACK_POINTER, PARAMETERS = 0x28, 0x210
SHARED_BYTES, STACK_BYTES = 228 << 10, 1 << 10
MOST_STEPS = 400_000
WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}
WITHOUT_EFFECT = {"NOP", "YIELD", "DEPBAR", "WARPSYNC", "ENDCOLLECTIVE", "BSYNC", "BAR"}


class Launch(NamedTuple):
    grid: Sequence[int]
    block: Sequence[int]
    argument: bytes


class Machine:
    """Threads at the lowest address go first, unless they wait at a barrier or to reconverge."""

    def __init__(self, code: Code, launch: Launch, blocks: Sequence[int], traffic: Traffic) -> None:
        self.code, self.traffic = code, traffic
        self.per_block = -(-prod(launch.block) // WARP) * WARP
        self.lane = np.arange(len(blocks) * self.per_block)
        bank = struct.pack("6I", *launch.block, *launch.grid).ljust(STACK_POINTER, b"\0")
        bank = (bank + struct.pack("I", STACK_BYTES)).ljust(PARAMETERS, b"\0") + launch.argument
        self.r = r = Registers(len(self.lane), code.constants | {0: bank})
        self.block, thread = np.divmod(self.lane, self.per_block)
        places = {
            "TID": (thread, launch.block),
            "CTAID": (np.take(blocks, self.block), launch.grid),
        }
        for name, (index, sizes) in places.items():
            for k, axis in enumerate("XYZ"):
                r.values[f"SR_{name}.{axis}"] = np.uint32(index // prod(sizes[:k]) % sizes[k])
        r.values |= {"SRZ": r.zero, "SR_CgaCtaId": r.zero, "SR_LANEID": np.uint32(thread % WARP)}
        self.shared = np.zeros(len(blocks) * SHARED_BYTES, np.uint8)
        self.stacks = np.zeros(r.count * STACK_BYTES, np.uint8)
        self.alive = thread < prod(launch.block)
        self.waiting: dict[int, Lanes] = {0: self.alive}  # By the address of their next step.
        self.members: dict[str, Lanes] = {}  # Of each point of reconvergence.
        self.multiply_adds = 0

    def run(self) -> int:
        """Returns the thread-instructions issued: 32 for each step of a warp, however few act."""
        issued = 0
        with np.errstate(all="ignore"):
            for _ in range(MOST_STEPS):
                if not self.waiting:
                    return issued
                address, threads = self._next()
                instruction = self.code.instructions[address]
                everyone = threads.all()
                issued += len(threads) if everyone else self._warps_of(threads).sum()
                try:
                    self._step(address, instruction, self.r.true if everyone else threads)
                except (LookupError, TypeError, ValueError) as error:
                    raise NotMeasured(f"cannot follow {instruction}: {error!r}") from error
        raise NotMeasured(f"more than {MOST_STEPS} steps")

    def _warps_of(self, threads: Lanes, size: int = WARP) -> Lanes:
        """All the threads of the warps, or blocks, that these are in."""
        return threads.reshape(-1, size).any(1).repeat(size)

    def _next(self) -> tuple[int, Lanes]:
        for address in sorted(self.waiting):
            threads = self.waiting[address]
            _, opcode, modifiers, operands = self.code.instructions[address]
            if opcode == "BAR":
                expected, size = self.alive, self.per_block
            elif opcode == "BSYNC":
                expected, size = self.alive & self.members[operands[0]], WARP
            elif opcode == "WARPSYNC" and "ALL" in modifiers:
                expected, size = self.alive, WARP
            else:
                return address, self.waiting.pop(address)
            ready = threads & ~self._warps_of(expected & ~threads, size)
            if ready.any():
                self._send(address, self.waiting.pop(address) & ~ready)
                return address, ready
        raise NotMeasured("its threads wait for each other")

    def _send(self, address: int, threads: Lanes) -> None:
        if address in self.waiting:
            self.waiting[address] = self.waiting[address] | threads
        elif threads is self.r.true or threads.any():
            self.waiting[address] = threads

    def _step(self, address: int, instruction: Instruction, threads: Lanes) -> None:
        r, after = self.r, address + INSTRUCTION_BYTES
        guard, opcode, modifiers, operands = instruction
        r.active = threads & r.predicate(guard) if guard else threads
        if opcode in ("BRA", "CALL", "EXIT", "BREAK") and "P" in "".join(operands[:1])[:3]:
            r.active = r.active & r.predicate(operands[0])
        # BRA.DIV leads to code for a warp that reaches a shuffle in parts, which ours never do.
        if not r.active.any() or "DIV" in modifiers:
            pass
        elif opcode in OPERATIONS:
            if opcode == "FFMA":
                self._count_multiply_adds(*operands[1:3])
            OPERATIONS[opcode](r, modifiers, *operands)
        elif opcode in ("LDG", "LD", "LDS", "LDL", "LDC", "ULDC"):
            self._load(opcode, modifiers, *operands)
        elif opcode in ("STG", "ST", "STS", "STL"):
            self._store(opcode, modifiers, *operands)
        elif opcode in ("BRA", "CALL", "BRX", "BRXU", "RET", "EXIT"):
            self._jump(opcode, operands, after)
            threads = threads & ~r.active
        elif opcode == "BSSY":
            others = self.members.get(operands[0], r.active) & ~self._warps_of(r.active)
            self.members[operands[0]] = others | r.active
        elif opcode == "BREAK":
            self.members[operands[-1]] = self.members[operands[-1]] & ~r.active
        elif opcode not in WITHOUT_EFFECT or "RED" in modifiers:
            raise NotMeasured(f"unknown instruction {'.'.join([opcode, *modifiers])}")
        self._send(after, threads)

    def _count_multiply_adds(self, *factors: str) -> None:
        """A literal factor is a function's coefficient, and a zero is padding or an idle slot."""
        if all("R" in factor for factor in factors):
            a, b = map(self.r.real, factors)
            self.multiply_adds += np.count_nonzero(self.r.active & (a != 0) & (b != 0))

    def _jump(self, opcode: str, operands: list[str], after: int) -> None:
        r = self.r
        if opcode == "EXIT":
            self.alive = self.alive & ~r.active
        elif opcode in ("BRA", "CALL"):
            self._send(self.code.labels[operands[-1]], r.active)
        else:
            base = after + int(operands[1], 16) if opcode != "RET" else 0
            targets = r.integer(operands[0], True) + base
            for target in np.unique(targets[r.active]):
                self._send(int(target), r.active & (targets == target))

    def _access(self, opcode: str, place: str, width: int, values: Lanes | None = None) -> Lanes:
        """Loads or stores a row of `width` bytes for each active thread."""
        active, at = self.r.active, self.r.address(place)
        if opcode[2:] in ("G", ""):
            return self.traffic.access(at, active, width, values)
        if opcode[2] == "S":
            memory, at = self.shared, at % (1 << 24) + self.block * SHARED_BYTES
        else:
            memory, at = self.stacks, at + self.lane * STACK_BYTES
        rows, index = memory.view(f"V{width}"), at[active] // width
        if values is not None:
            rows[index] = values
        return rows[index]

    def _load(self, opcode: str, modifiers: list[str], to: str, place: str) -> None:
        r = self.r
        width, kind = _item(modifiers)
        if opcode.endswith("LDC"):
            words = [r.constant(place, k).astype(kind) for k in range(-(-width // 4))]
        else:
            loaded = self._access(opcode, place, width).view(kind).reshape(r.active.sum(), -1)
            words = np.zeros((loaded.shape[1], r.count), kind)
            words[:, r.active] = loaded.T
        for k, word in enumerate(words):
            r.set(following(to, k), word)

    def _store(self, opcode: str, modifiers: list[str], place: str, source: str) -> None:
        width, kind = _item(modifiers)
        words = [self.r.word(following(source, k)) for k in range(-(-width // 4))]
        values = np.stack(words, 1)[self.r.active].astype(kind)
        self._access(opcode, place, width, values.view(f"V{width}")[:, 0])


def _item(modifiers: list[str]) -> tuple[int, str]:
    """The bytes that a thread moves, and the type of each register's part of them."""
    name = next((name for name in modifiers if name in WIDTHS), "")
    width = WIDTHS.get(name, 4)
    return width, f"{'i' if name[:1] == 'S' else 'u'}{min(width, 4)}"
