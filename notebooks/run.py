"""Runs notebooks, and stores their outputs in them."""

import argparse
import os
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parent
MOST_BYTES = 10**6


def run(path: Path, short: bool) -> None:
    start, notebook = time.perf_counter(), nbformat.read(path, as_version=4)
    NotebookClient(
        notebook,
        timeout=1200,
        record_timing=False,
        coalesce_streams=True,  # A progress bar's last state is enough.
        resources={"metadata": {"path": str(FOLDER)}},
    ).execute()
    text = nbformat.writes(notebook) + "\n"
    if len(text.encode()) >= MOST_BYTES:
        sys.exit(f"{path.name} would have {len(text.encode())} bytes: draw smaller pictures")
    if not short:
        path.write_text(text)
    print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="+", help="those that the files' names start with")
    parser.add_argument("--short", action="store_true", help="do less, and store nothing")
    options = parser.parse_args()
    os.environ["NOTEBOOKS_SHORT"] = str(int(options.short))
    # The kernel is started as `python`, which must be this one.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for number in options.numbers:
        [notebook] = FOLDER.glob(f"{number}-*.ipynb")
        run(notebook, options.short)
