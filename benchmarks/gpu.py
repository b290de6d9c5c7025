"""The GPU benchmark: whole training steps, and then single passes, beside PyTorch's.

Each table gives both sides the same precision. Rows come in order of importance, with
torch.compile's last, as compiling takes most of the time.
"""

import argparse
import math
import sys
import time
import traceback
from collections.abc import Callable

import gpu_passes
import gpu_steps
from gpu_peers import COMPILED, EAGER, Peer, Setup

import pytensor_ops as po

# No row is begun with less time left. Compiling a network may take this long.
SECONDS_FOR_A_ROW = 45
Timer = Callable[[Setup, list[Peer]], dict[str, float]]


def cells(times: dict[str, float], peers: list[Peer]) -> list[str]:
    """Each peer is held against our fastest way, and runs in its own fastest memory format."""
    own = [times.get(name) for name in ("ours", "cudnn")]
    best = min(filter(None, own))
    row = [f"{seconds * 1e3:.3f}" if seconds else "-" for seconds in own]
    for title in dict.fromkeys(peer.title for peer in peers):
        theirs = min(times.get(peer.name, math.inf) for peer in peers if peer.title == title)
        row.append(f"{theirs * 1e3:.3f} ({theirs / best:.2f}x)")
    return row


def table(kind: str, rows: dict[str, Timer], setup: Setup, peers: list[Peer], end: float) -> bool:
    """Whether every row that was timed agrees. One that fails does not stop the others."""
    titles = [
        f"{kind}, {setup.precision} precision",
        "our kernels",
        "with cuDNN",
        *dict.fromkeys(peer.title for peer in peers),
    ]
    print(f"\n| {' | '.join(titles)} |\n{'| --- ' * len(titles)}|")
    failures = []
    for name, timer in rows.items():
        if end - time.monotonic() < SECONDS_FOR_A_ROW:
            print(f"| {name} | not reached in time |")
            continue
        try:
            print(f"| {name} | {' | '.join(cells(timer(setup, peers), peers))} |", flush=True)
        except Exception as error:
            print(f"| {name} | FAILED: {' '.join(str(error).split())[:200]} |", flush=True)
            failures.append(traceback.format_exc())
    print(*(f"\n```\n{failure[-2000:]}```" for failure in failures), end="", flush=True)
    return not failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="networks and workloads, by name")
    parser.add_argument("--seconds", type=float, default=math.inf, help="when to have finished")
    parser.add_argument("--rehearse", action="store_true", help="tiny, with PyTorch on the CPU")
    options = parser.parse_args()
    end, setup = time.monotonic() + options.seconds, Setup.find(options.rehearse)
    setups = [setup, setup._replace(precision="tf32")]
    tables = [("training step", gpu_steps.rows(s), s) for s in reversed(setups)]
    tables += [("pass", gpu_passes.rows(s), s) for s in setups]
    if unknown := set(options.only).difference(*(rows for _, rows, _ in tables)):
        parser.error(f"unknown: {', '.join(unknown)}")
    print(f"{po.cuda.devices()[0].name}, float32, in ms, with PyTorch's time over ours. {setup}")
    passed = True
    for peers in [EAGER, COMPILED] if setup.device else [[]]:
        for kind, rows, own in tables:
            if chosen := {n: row for n, row in rows.items() if n in (options.only or rows)}:
                passed &= table(kind, chosen, own, peers, end)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
