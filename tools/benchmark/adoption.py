"""Measures what a Python user gains or loses by switching, on ordinary libraries.

    PYTHONPATH=build/lib/python python3 tools/benchmark/adoption.py

Each allocator has a process of its own, and they take turns at timed passes. It needs a GPU, CuPy,
Transformers, Lightning and timm.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from operator import attrgetter
from typing import Any, NamedTuple

import quarry

ALLOCATORS = ("own", "quarry", "expandable")
# The most that Quarry may take of the time on the framework's own allocator.
TIME_TARGETS = {
    "tensor": 1.0,
    "tensor_on_a_side_stream": 1.0,
    "cupy_array": 1.05,
    "cupy_array_on_a_side_stream": 1.05,
    "trainer": 1.02,
    "lightning": 1.02,
    "timm": 1.02,
    "fsdp": 1.02,
    "generate": 1.02,
}
GRAPH_MEMORY_TARGET = 1.1

_pass: list[Callable[[], object]] = []


def start(allocator: str) -> None:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    os.environ["PYTORCH_ALLOC_CONF"] = f"expandable_segments:{allocator == 'expandable'}"
    if allocator == "quarry":
        quarry.use_in_torch()
        quarry.use_in_cupy()


def call(name: str) -> Any:  # noqa: ANN401
    import adoption_workloads

    return getattr(adoption_workloads, name)()


def prepare(name: str) -> None:
    _pass.clear()
    call("start_afresh")
    _pass.append(call(name))
    _pass[0]()


class Timed(NamedTuple):
    seconds: float
    step_seconds: float | None
    result: object


def time_pass() -> Timed:
    import adoption_workloads

    with adoption_workloads.step_clock() as step_seconds:
        started = time.perf_counter()
        result = _pass[0]()
        return Timed(time.perf_counter() - started, step_seconds(), result)


def verdict(ratio: float, target: float) -> str:
    return f"{ratio:.3f} (target {target:.2f}: {'met' if ratio <= target else 'MISSED'})"


def compare_time(name: str, pair: list[ProcessPoolExecutor], passes: int) -> bool:
    """Prints the two medians, and returns whether the results were the same."""
    for prepared in [process.submit(prepare, name) for process in pair]:
        prepared.result()
    own, ours = zip(
        *([each.submit(time_pass).result() for each in pair] for _ in range(passes)), strict=True
    )
    is_same = [each.result for each in own] == [each.result for each in ours]

    def report(row: str, field: str, is_judged: bool) -> None:
        own_ms, our_ms = (
            1000 * statistics.median(map(attrgetter(field), run)) for run in (own, ours)
        )
        ratio = our_ms / own_ms
        figure = verdict(ratio, TIME_TARGETS[name]) if is_judged else f"{ratio:.3f}"
        print(f"{row:<28}{own_ms:9.2f}{our_ms:9.2f}  {figure}", flush=True)

    # A trainer's pass also sets itself up, empties the cache and fills it again.
    has_steps = own[0].step_seconds is not None
    report(name, "seconds", not has_steps)
    if has_steps:
        report(f"{name}, a step", "step_seconds", True)
    if not is_same:
        print(f"{name}: RESULTS DIFFER")
    return is_same


def compare_memory(processes: list[ProcessPoolExecutor]) -> None:
    def on_each(name: str) -> list[Any]:
        running: list[Future[Any]] = [process.submit(call, name) for process in processes]
        return [each.result() for each in running]

    for process in processes:
        process.submit(prepare, "tensor").result()
    own, ours, _ = on_each("mib_of_102_graphs")
    print(
        f"102 graphs in one pool, MiB: {own} and {ours}: {verdict(ours / own, GRAPH_MEMORY_TARGET)}"
    )
    batches = zip(ALLOCATORS, on_each("largest_batch"), strict=True)
    print("largest batch that trains in 8 GiB:", ", ".join(f"{name} {n}" for name, n in batches))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [*TIME_TARGETS, "memory"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--passes", type=int, default=15, help="timed passes of each allocator")
    arguments = parser.parse_args()

    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = [
            stack.enter_context(ProcessPoolExecutor(1, spawn, start, (name,)))
            for name in ALLOCATORS
        ]
        print(f"{'ms a pass':<28}{'own':>9}{'Quarry':>9}")
        same = [
            compare_time(name, processes[:2], arguments.passes)
            for name in arguments.only
            if name != "memory"
        ]
        if "memory" in arguments.only:
            compare_memory(processes)
    return 0 if all(same) else 1


if __name__ == "__main__":
    sys.exit(main())
