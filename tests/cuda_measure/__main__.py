"""Reports what each CUDA kernel executes on the benchmark's shapes, in float32 and for sm_90.

These are counts, not timings. A few blocks of each launch are stepped through the machine code.
A row is one kind of launch, or in a training step all the launches of one kernel.

- MB: what a launch must move, if it reads each input and writes each output once.
- instructions: thread-instructions issued for each of those bytes. Idle lanes count.
- 16-byte: the share of the loaded bytes that come by 16-byte loads.
- sectors: the 32-byte sectors that each warp's loads and stores touch, over the least they could.
- multiply-adds: the share of the instructions that multiply two variables, neither of them zero.
  With more than 5 of those a byte, a launch is bound by arithmetic and the aim does not apply.
  Zeros in the data, as after a ReLU, lower this count, and products that are discarded raise it.

A summary by family follows. It leaves out the training steps, and launches under 0.3 MB.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

import tests.conftest  # noqa: F401  (It chooses the caches, before PyTensor is imported.)
from pytensor_ops.cuda import _kernels
from tests.cuda_measure import measures, summary, workloads
from tests.cuda_measure.sass import NotMeasured
from tests.cuda_measure.watch import Record, Watcher

COLUMNS = "workload kernel launches MB instructions 16-byte sectors multiply-adds registers spills"


def cells(records: list[Record]) -> list[object]:
    """For launches of one kernel."""
    name, cubin, launches = records[0].name, records[0].cubin, sum(r.launches for r in records)
    compiled = measures.registers(cubin), measures.spilled_bytes(cubin)
    for record in records:
        if isinstance(record.counts, NotMeasured):
            return [f"`{name}`", launches, *[""] * 5, *compiled, f"not measured: {record.counts}"]
    total = measures.Counts(*sum(np.multiply(r.counts, r.launches) for r in records))
    figures = [f"{total.bytes_to_move / launches / 1e6:.2f}", f"{total.per_byte:.1f}"]
    figures += [f"{total.wide_share:.0%}", f"{total.sector_ratio:.2f}"]
    figures += [f"{total.multiply_add_share:.0%}"]
    verdict = measures.verdict(cubin, total, launches)
    return [f"`{name}`", launches, *figures, *compiled, verdict]


def rows(workload: str, records: list[Record]) -> Iterator[str]:
    groups = defaultdict(list)
    for index, record in enumerate(records):
        groups[record.cubin if "step:" in workload else index].append(record)
    for group in groups.values():
        yield summary.line([workload, *cells(group)])


def unreached() -> list[str]:
    launches: dict[str, int] = defaultdict(int)
    for kernel in _kernels.all_kernels():
        launches[kernel.expression.partition("<")[0].split("::")[-1]] += kernel.launches
    return sorted(name for name, count in launches.items() if not count)


def main() -> None:
    cases = workloads.cases()
    parser = argparse.ArgumentParser(
        "python -m tests.cuda_measure",
        description=__doc__,
        epilog=f"workloads: {' '.join(cases)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "names", nargs="*", help="a workload, or its part before or after the colon"
    )
    names = parser.parse_args().names
    known = {case: {case, *case.split(":")} for case in cases}
    if unknown := set(names).difference(*known.values()):
        parser.error(f"no workload is named {', '.join(sorted(unknown))}; --help lists them")
    watcher, passes = Watcher(), []
    print("Counts from the sm_90 machine code, not timings. --help explains the columns.\n")
    print(summary.heading([*COLUMNS.split(), "verdict"]))
    for case, run in cases.items():
        if not names or known[case] & set(names):
            records = watcher.records(run)
            print(*rows(case, records), sep="\n", flush=True)
            passes += [(case, record) for record in records if "step:" not in case]
    for table in summary.tables(passes):
        print(f"\n{table}")
    if not names:
        print(f"\nKernels that no workload reached: {', '.join(unreached()) or 'none'}.")


main()
