"""The launches of single passes, by family, as the tables in docs/cuda-internals.md have them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tests.cuda_measure import measures
from tests.cuda_measure.sass import NotMeasured
from tests.cuda_measure.watch import Record

# Each is searched for in "workload kernel", and the first that is found names the family.
FAMILIES = {
    "copies and generated kernels": r" (map|reduce|gather_|commit)",
    "a bias's gradient, split sums": r" sum_by_channel",
    "a convolution's epilogue": r" finish_conv",
    "depthwise and narrowly grouped convolution": r" depthwise",
    "convolution": r"^convolution",
    "norms": r"^\w+_norm:",
    "padding, resizing": r"^(pad|resize):",
    "activations, dropout, sigmoid loss": r" apply_(activation|gelu|dropout|sigmoid)",
    "adaptive pooling": r"^adaptive",
    "softmax, cross-entropy": r" softmax",
    "LRN": r"^lrn:",
    "pooling": r"^pool:",
    "columns": r"^im2col:",
    "grid sampling": r"^grid_sample:",
    "cropper": r"^crop",
    "optical flow": r"^flow:",
}


def line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def heading(columns: Sequence[str]) -> str:
    return f"{line(columns)}\n{line(['---'] * len(columns))}"


def family_of(workload: str, kernel: str) -> str:
    found = (name for name, rule in FAMILIES.items() if re.search(rule, f"{workload} {kernel}"))
    return next(found, workload.partition(":")[0])


def _span(values: list[float], form: str) -> str:
    return " to ".join(dict.fromkeys(format(v, form) for v in (min(values), max(values))))


def _by_memory(records: list[Record]) -> list[object]:
    met = sum(measures.verdict(r.cubin, r.counts) == "met" for r in records)
    per_byte = [r.counts.per_byte for r in records]
    few = sum(value <= measures.MOST_INSTRUCTIONS for value in per_byte)
    return [met, few, _span(per_byte, ".1f")]


def _by_arithmetic(records: list[Record]) -> list[object]:
    needed = [r.counts.multiply_adds / r.counts.bytes_to_move for r in records]
    return [_span(needed, ".0f"), _span([r.counts.multiply_add_share for r in records], ".0%")]


def tables(passes: Iterable[tuple[str, Record]]) -> Iterator[str]:
    """Of each workload's records. Launches that differ only in their pointers count once."""
    memory, arithmetic, unmeasured = defaultdict(list), defaultdict(list), defaultdict(list)
    for workload, record in passes:
        family = family_of(workload, record.name)
        if isinstance(record.counts, NotMeasured):
            unmeasured[family].append(record)
        elif record.counts.bytes_to_move >= measures.SMALL_BYTES:
            (arithmetic if record.counts.is_bound_by_arithmetic else memory)[family].append(record)
    aims = ["meet the aim", f"at most {measures.MOST_INSTRUCTIONS} a byte", "range"]
    shares = ["multiply-adds a byte", "their share of the instructions"]
    for title, families, columns, cells in [
        ("bound by memory", memory, aims, _by_memory),
        ("bound by arithmetic", arithmetic, shares, _by_arithmetic),
        ("not measured", unmeasured, [], lambda records: []),
    ]:
        if families:
            rows = [line([name, len(own), *cells(own)]) for name, own in sorted(families.items())]
            yield "\n".join([heading([title, "launches", *columns]), *rows])
