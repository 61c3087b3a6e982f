"""What the tests of whole programs share."""

import os
import subprocess
from pathlib import Path

SOURCE = Path(os.environ["QUARRY_SOURCE"])
TRACES = Path(os.environ["QUARRY_COMMAND"]).parent / "benchmark/traces"
QUARRY = os.environ["QUARRY_COMMAND"]
NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}

SMALL_LOG = """Thread,Time,Action,Pointer,Size,Stream
1,00:00:00.1,allocate,0x1000,4000,0
1,00:00:00.2,allocate,0x2000,1000,0x50
1,00:00:00.3,free,0x1000,4000,0
"""


def write_log(text=SMALL_LOG, name="log.csv"):
    Path(name).write_text(text)
    return Path(name).absolute()


def run_program(*command, succeeds=True, **options):
    result = subprocess.run(command, capture_output=True, errors="replace", **options)
    assert (result.returncode == 0) == succeeds, result.stderr
    assert result.returncode >= 0, "it was killed by a signal"
    return result
