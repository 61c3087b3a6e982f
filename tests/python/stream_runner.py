"""Runs scenarios of several streams on one allocator, and writes what each returns.

usage: stream_runner.py MODULE ALLOCATOR OUTPUT SCENARIO...

ALLOCATOR is "native", or a strategy such as "pool". With "callbacks-pool", PyTorch is on Quarry
through its pluggable allocator. OUTPUT is created once the allocator is installed, and gets a line
of JSON for each scenario. The first error ends the process, since it may have broken the context.

MODULE has the scenarios, each of which takes a `Trial`, and these functions:
    install(way)    puts its frameworks on "native", "quarry" or "callbacks"
    empty_caches()  waits for the device, and gives their idle memory back
"""

import faulthandler
import fcntl
import gc
import importlib
import json
import os
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

import quarry

MIB = 1 << 20
TIME_LIMIT_SECONDS = 120

# A scenario reads this many elements, spread over the block, after its hold.
SAMPLES = 1024


@dataclass(frozen=True)
class Trial:
    hold_ms: int
    """How long a stream is held back."""
    large_bytes: int
    """The size of a block that an allocator would much rather reuse than hold twice."""

    @property
    def hold_cycles(self):
        """At 2 GHz. A slower GPU holds for longer."""
        return self.hold_ms * 2_000_000


# A kernel's first launch may wait for the whole device, which would hide a missing wait. So each
# scenario is first rehearsed, with no hold.
REHEARSAL = Trial(hold_ms=0, large_bytes=8 * MIB)
MEASURED = Trial(hold_ms=80, large_bytes=1536 * MIB)


def run(module, name, strategy, trial):
    """Runs a scenario on an empty allocator. `strategy` is None for the framework's own."""
    faulthandler.dump_traceback_later(TIME_LIMIT_SECONDS, exit=True)
    if strategy is not None:
        quarry.set_allocator(strategy)
    result = {"value": getattr(module, name)(trial)}
    if strategy is not None:
        stats = quarry.stats()
        assert stats.allocations > 0, "the memory did not come from Quarry"
        result["peak_reserved_bytes"] = stats.peak_reserved_bytes
    gc.collect()
    gc.freeze()  # Later collections skip the frameworks' own objects, and so fit within a hold.
    module.empty_caches()
    faulthandler.cancel_dump_traceback_later()
    return result


def main(module_name, allocator, output, *names):
    faulthandler.enable()
    faulthandler.dump_traceback_later(TIME_LIMIT_SECONDS, exit=True)
    module = importlib.import_module(module_name)
    if allocator == "native":
        way, strategy = "native", None
    else:
        way = "callbacks" if allocator.startswith("callbacks-") else "quarry"
        strategy = allocator.removeprefix("callbacks-")
    module.install(way)

    with Path(output).open("w") as results:
        for name in names:
            run(module, name, strategy, REHEARSAL)
            # Processes take turns, since another one's hold would delay this one past its own.
            with Path(output).with_name("lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                result = run(module, name, strategy, MEASURED)
            print(json.dumps(result), file=results, flush=True)


if __name__ == "__main__":
    # An orderly exit can hang in NCCL or on a broken context. exit_test.py covers that of Quarry.
    try:
        main(*sys.argv[1:])
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
