"""Records the trace of one of the programs in recorded_programs.py.

    PYTHONPATH=build/lib/python python3 tools/benchmark/record.py PROGRAM OUTPUT.csv.gz

It needs a GPU with 10 GiB. tools/benchmark/traces/meson.build lists the traces that are shipped.
"""

import argparse
import gzip
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import quarry
import torch
from recorded_programs import PROGRAMS

EVENTS = 30_000


def record(steps: Iterator[object], log: Path) -> bytes:
    """Runs a program until the log has enough events, and returns the log."""
    os.environ["QUARRY_ALLOCATOR"] = f"pool:trace={log}"
    quarry.use_in_torch()
    quarry.use_in_cupy()
    torch.manual_seed(0)
    for _ in steps:
        if log.read_bytes().count(b"\n") > EVENTS:
            break
    torch.cuda.synchronize()
    return log.read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("program", choices=PROGRAMS)
    parser.add_argument("output", type=Path, help="the compressed trace to write")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = record(PROGRAMS[arguments.program](), Path(folder) / "log.csv")
    arguments.output.write_bytes(gzip.compress(rows, mtime=0))
    print(f"{len(rows.splitlines()) - 1} events in {arguments.output}")


if __name__ == "__main__":
    main()
