"""Records the trace vision-eight-streams: image inference in PyTorch on eight streams.

    PYTHONPATH=build/lib/python python3 tools/benchmark/record_inference.py OUTPUT.csv.gz

It needs a GPU with a few GiB. tools/benchmark/traces/meson.build lists the traces that are shipped.
"""

import argparse
import gzip
import os
import tempfile
from pathlib import Path

import quarry

STREAMS = 8
# cuDNN plans each new shape, which is most of the run's time, so there are only a few dozen.
BATCHES = (1, 3, 8, 12, 20, 32, 48)
SIDES = (160, 224, 288, 384)
EVENTS = 30_000


def record(log: Path) -> bytes:
    """Runs the loop until the log has enough events, and returns the log."""
    os.environ["QUARRY_ALLOCATOR"] = f"pool:trace={log}"
    import torch
    from pytorch_workloads import Inference

    quarry.use_in_torch()
    torch.manual_seed(0)
    workload = Inference("cuda", False, STREAMS, BATCHES, SIDES)
    torch.cuda.synchronize()  # The weights were made on another stream than those that read them.
    for _ in workload.steps():
        if log.read_bytes().count(b"\n") > EVENTS:
            break
    torch.cuda.synchronize()
    print(f"{torch.cuda.max_memory_allocated() >> 20} MiB live at the peak")
    return log.read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path, help="the compressed trace to write")
    output = parser.parse_args().output
    with tempfile.TemporaryDirectory() as folder:
        rows = record(Path(folder) / "log.csv")
    output.write_bytes(gzip.compress(rows, mtime=0))
    print(f"{len(rows.splitlines()) - 1} events in {output}")


if __name__ == "__main__":
    main()
