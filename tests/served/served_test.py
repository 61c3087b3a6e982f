"""Programs with nothing of Quarry in them do the same under `quarry run`, on a GPU."""

import contextlib
import csv
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).resolve().parents[1] / "python"))
from frameworks import has_gpu, needs

PROGRAM = os.environ["QUARRY_EVERY_CALL"]
PARTS = subprocess.check_output([f"{PROGRAM}-static"], text=True).split()
WATCH_FREE_MEMORY = {"full_device", "full_device_beside_work", "lagging_streams", "resets"}

pytestmark = pytest.mark.skipif(not has_gpu(), reason="needs a GPU")


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def quarry_run(*command):
    return run(sys.executable, "-m", "quarry", "run", *command)


def peak_of(kind, summary):
    number, unit = re.search(rf"device 0 peaked at.* (\S+) (\w+) {kind}", summary).groups()
    return float(number) * 1024 ** ["B", "KiB", "MiB", "GiB"].index(unit)


@pytest.mark.parametrize("part", PARTS)
def test_every_call_answers_as_it_does_natively(part):
    jobs = [(run, f"{PROGRAM}-static", part)]
    jobs += [(quarry_run, "--summary", f"{PROGRAM}-{kind}", part) for kind in ("static", "shared")]
    jobs += [(quarry_run, "--summary", "--keep-freed", f"{PROGRAM}-static", part)]
    with ThreadPoolExecutor(1 if part in WATCH_FREE_MEMORY else len(jobs)) as threads:
        plain, *served = threads.map(lambda job: job[0](*job[1:]), jobs)
    assert plain.stdout.endswith("done\n"), plain.stderr
    for result in served:
        assert result.stdout.splitlines() == plain.stdout.splitlines()
        assert result.returncode == 0
        assert peak_of("live", result.stderr) > 0


def test_a_pipeline_needs_memory_only_for_its_blocks_in_flight():
    result = quarry_run("--summary", f"{PROGRAM}-static", "pipelines")
    assert 256 << 20 <= peak_of("reserved", result.stderr) <= 1 << 30


@contextlib.contextmanager
def worker(*launcher):
    """Gives a function that has another process allocate and free a block.

    That returns CUDA's status, and the free memory that the process then sees. Its `child` is that
    process.
    """
    command = [*launcher, f"{PROGRAM}-static", "orders"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:

        def order(kind="none", size=0):
            print(kind, size, file=child.stdin, flush=True)
            return [int(word) for word in child.stdout.readline().split()]

        order.child = child
        order()
        yield order
    assert child.returncode == 0


LAUNCHER = [sys.executable, "-m", "quarry", "run"]
BLOCK = 768 << 20
SLACK = 256 << 20
FREES = ["plain", "ordered", "ordered-event", "ordered-cudaFree"]


@pytest.mark.parametrize("kind", FREES)
def test_what_one_process_has_freed_another_can_have_at_once(kind):
    with worker(*LAUNCHER) as first, worker(*LAUNCHER) as second, worker() as outside:
        nearly_all = outside()[1] - SLACK
        for giver, taker in [(first, second), (second, first), (first, outside)] * 2:
            for size in (BLOCK, BLOCK, 2 * SLACK):
                assert giver(kind, size)[0] == 0
            assert taker(kind, nearly_all)[0] == 0


@contextlib.contextmanager
def stopped(child):
    child.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        child.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("kind", FREES)
def test_a_process_that_was_alone_holds_no_freed_memory_when_it_is_stopped(kind):
    with worker(*LAUNCHER), worker() as outside:
        nearly_all = outside()[1] - SLACK
    with worker(*LAUNCHER) as giver:
        end = time.monotonic() + 0.3
        while time.monotonic() < end:
            assert giver(kind, BLOCK)[0] == 0
        with stopped(giver.child), worker() as newcomer:
            assert newcomer(kind, nearly_all)[0] == 0


@pytest.mark.parametrize("kind", ["plain", "ordered"])
def test_with_keep_freed_a_large_block_stays_only_for_a_moment(kind):
    with worker(*LAUNCHER, "--keep-freed") as giver, worker() as outside:
        little_used = outside()[1] - SLACK
        deadline = time.monotonic() + 10
        while giver(kind, BLOCK)[0] != 0 or outside()[1] > little_used:
            assert time.monotonic() < deadline
        while outside()[1] < little_used:
            assert time.monotonic() < deadline + 10


def test_a_limit_refuses_and_a_trace_records(tmp_path):
    trace = tmp_path / "trace.csv"
    result = quarry_run("-a", f"pool:limit=64MiB,trace={trace}", f"{PROGRAM}-static", "waits")
    answers = [line for line in result.stdout.splitlines() if line.startswith("cudaMalloc(")]
    assert [line.split()[-1] for line in answers] == ["0", "0", "2", "2"]
    rows = {(row["Action"], row["Size"]) for row in csv.DictReader(trace.open())}
    assert {("allocate", "5000"), ("free", "5000"), ("allocate failure", str(70 << 20))} <= rows


@pytest.mark.parametrize(
    ("part", "misuse"), [("bad_arguments", "double free"), ("pitched_blocks", "leak")]
)
def test_check_finds_misuse(part, misuse):
    result = quarry_run("-a", "pool:check", f"{PROGRAM}-static", part)
    assert misuse in result.stderr
    assert result.returncode != 0


def test_check_finds_nothing_in_a_right_program():
    result = quarry_run("-a", "pool:check", f"{PROGRAM}-static", "waits")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_compute_sanitizer_finds_what_it_does_natively():
    command = ["compute-sanitizer", "--leak-check=full", f"{PROGRAM}-static", "pitched_blocks"]
    plain, served = (
        re.findall(r"\w+ SUMMARY.*", way(*command).stdout) for way in (run, quarry_run)
    )
    assert plain
    assert served == plain


JAX = """
import hashlib, jax, jax.numpy as jnp, numpy, torch
values = jax.random.normal(jax.random.key(0), (8192, 8192))
for _ in range(5):
    values = jnp.sin(values) + values.T
print(hashlib.sha256(numpy.asarray(values)).hexdigest())
stats = jax.devices()[0].memory_stats()
print(",".join(sorted(stats)), round(stats["bytes_limit"] / 2**30))
free, total = torch.cuda.mem_get_info()
print(free > total / 2)
"""


@needs("jax")
@needs("torch")
def test_jax_draws_on_the_pool_and_takes_nothing_up_front():
    plain = run(sys.executable, "-c", JAX)
    served = quarry_run("--summary", sys.executable, "-c", JAX)
    assert plain.stdout.split()[3:] == ["False"], plain.stderr
    assert served.stdout.split() == [*plain.stdout.split()[:3], "True"], served.stderr
    assert 2**29 <= peak_of("live", served.stderr) < 2**32


ASYNC_BACKEND = """
import os
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
import torch
kept = torch.ones(1 << 29, dtype=torch.uint8, device="cuda")
try:
    torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
except torch.OutOfMemoryError:
    print(torch.cuda.get_allocator_backend(), kept[-1].item())
"""


@needs("torch")
def test_a_limit_covers_pytorchs_async_backend():
    result = quarry_run("-a", "pool:limit=1GiB", sys.executable, "-c", ASYNC_BACKEND)
    assert result.stdout == "cudaMallocAsync 1\n", result.stderr
