"""Python exits with status 0 while daemon threads use a framework, on Quarry as without it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from frameworks import CALLBACKS, STRATEGIES, needs

# Python ends a daemon thread when it next asks for the interpreter's lock.
CUPY = """
import threading, time, cupy, quarry
{install}
running = threading.Barrier(5, timeout=60)

def allocate_for_ever():
    kept = cupy.empty(1000)
    running.wait()
    while True:
        kept = cupy.empty(1000)

for _ in range(4):
    threading.Thread(target=allocate_for_ever, daemon=True).start()
running.wait()
time.sleep(0.05)
"""

# PyTorch itself aborts if Python ends a thread inside one of its operators. So these threads stop
# in the last exit handler, each with a tensor and a stream of its own.
TORCH = """
import atexit, threading
exiting = threading.Event()
running, stopped = threading.Barrier(5, timeout=60), threading.Barrier(5, timeout=60)
atexit.register(stopped.wait)
atexit.register(exiting.set)

import quarry, torch, torch_callbacks
{install}

def allocate_until_exit():
    torch.cuda.set_stream(torch.cuda.Stream())
    kept = torch.ones(1000, device="cuda")
    running.wait()
    while not exiting.is_set():
        kept = torch.ones(1000, device="cuda")
    stopped.wait()
    threading.Event().wait()

for _ in range(4):
    threading.Thread(target=allocate_until_exit, daemon=True).start()
running.wait()
"""

HERE = Path(__file__).parent
PROOF_OF_QUARRY = "assert quarry.stats().live_bytes > 0"


def failures(program, framework, allocators, runs):
    """Runs the program on each allocator, all at once, and describes the runs that fail."""

    def run(allocator):
        if allocator == "native":
            code = program.format(install="")
        else:
            strategy = allocator.removeprefix("callbacks-")
            way = (
                f"quarry.use_in_{framework}" if strategy == allocator else "torch_callbacks.install"
            )
            install = f"{way}(); quarry.set_allocator({strategy!r})"
            code = program.format(install=install) + PROOF_OF_QUARRY
        command = [sys.executable, "-B", "-c", code]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=HERE)

    each_run = ["native", *allocators] * runs
    with ThreadPoolExecutor(len(each_run)) as threads:
        return [
            f"on {allocator}, status {process.returncode}: {process.stderr}"
            for allocator, process in zip(each_run, threads.map(run, each_run), strict=True)
            if process.returncode != 0
        ]


@pytest.mark.parametrize(
    ("framework", "allocators", "runs"),
    [
        pytest.param("cupy", STRATEGIES, 4, marks=needs("cupy"), id="cupy"),
        pytest.param("torch", STRATEGIES + CALLBACKS, 2, marks=needs("torch"), id="torch"),
    ],
)
def test_the_status_is_0_with_daemon_threads_alive(framework, allocators, runs):
    found = failures({"cupy": CUPY, "torch": TORCH}[framework], framework, allocators, runs)
    assert not found, "\n".join(found)
