"""Draws docs/performance.png from the table of standard shapes in docs/performance.md."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    section = (DOCS / "performance.md").read_text().split("# Standard shapes")[1].split("\n#")[0]
    lines = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")]
    heading, _, *rows = [[cell.strip() for cell in line] for line in lines]
    columns = [i for i, name in enumerate(heading) if name == "peer / ours"]
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(rows))
    for column, label, shift in zip(columns, ["float32", "float64"], [-0.2, 0.2], strict=True):
        ratios = np.array([float(row[column]) for row in rows])
        bars = axes.bar(places + shift, ratios - 1, 0.4, bottom=1, label=label)
        axes.bar_label(bars, [f"{r:.1f}" if r < 10 else f"{r:.0f}" for r in ratios], fontsize=7)
    ticks = [1, 2, 5, 10, 20, 50]
    axes.set_yscale("log")
    axes.set_yticks(ticks, map(str, ticks))
    axes.set_yticks([], minor=True)
    axes.set_ylim(0.8, 1.3 * max(float(row[column]) for row in rows for column in columns))
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(places, [row[0] for row in rows], rotation=40, ha="right")
    axes.set_ylabel("the peer's time over ours")
    axes.set_title("A forward and backward pass, against the faster of PyTorch and JAX")
    axes.legend(loc="upper left", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "performance.png", dpi=100)


if __name__ == "__main__":
    main()
