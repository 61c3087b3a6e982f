"""What the manual shows of the Python package, and of the environment variables."""

import os
import subprocess
import sys

import pytest
import quarry
from machine import needs, needs_gpu


def run_python(code, **variables):
    command = [sys.executable, "-c", f"import quarry\n{code}"]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("device", ["host", pytest.param(0, marks=needs_gpu)])
def test_it_sets_watches_and_trims_a_devices_allocator(device):
    quarry.set_allocator(spec="pool:initial=4MiB", device=device)
    assert quarry.get_allocator(device=device).startswith("pool:")
    stats = quarry.stats(device=device)
    assert min(stats.reserved_bytes, stats.peak_reserved_bytes) >= 4 << 20
    assert stats.live_bytes == stats.peak_live_bytes == stats.moved_bytes == 0
    assert stats.allocations == stats.deallocations == 0
    with quarry.label("nothing"):
        assert list(quarry.holders(device=device)) == []
    quarry.trim(device=device)
    quarry.reset_peaks(device=device)
    assert quarry.stats(device).peak_reserved_bytes == quarry.stats(device).reserved_bytes


@needs_gpu
def test_the_device_is_the_current_gpu_by_default():
    quarry.set_allocator("direct")
    quarry.trim()
    quarry.reset_peaks()
    assert (quarry.get_allocator(), quarry.get_allocator(0)) == ("direct", "direct")
    assert (quarry.stats().live_bytes, list(quarry.holders())) == (0, [])


def test_its_exceptions_derive_from_error():
    assert issubclass(quarry.OutOfMemoryError, quarry.Error)
    with pytest.raises(quarry.OutOfMemoryError):
        quarry.set_allocator("pool:initial=1000TiB", "host")
    with pytest.raises(quarry.Error):
        quarry.set_allocator("no-such-strategy", "host")


@pytest.mark.parametrize("name", ["use_in_torch", "use_in_cupy", "use_in_numba"])
def test_it_has_a_function_for_each_framework(name):
    assert callable(getattr(quarry, name))


@needs_gpu
@needs("torch")
def test_pytorch_allocates_from_it():
    code = """
import torch
quarry.use_in_torch()
with quarry.label("weights"):
    weights = torch.ones(1024, 1024, device="cuda")
print(quarry.stats().live_bytes, torch.cuda.memory_allocated())
[holder] = quarry.holders()
print(holder.live_bytes, holder.live_blocks, holder.bytes_at_peak)
quarry.set_allocator("pool:limit=1GiB")
try:
    torch.empty(1 << 30, device="cuda")
except torch.OutOfMemoryError:
    print(int(weights.sum()))
"""
    assert run_python(code).stdout == "4194304 4194304\n4194304 1 4194304\n1048576\n"


@needs_gpu
@needs("cupy")
def test_cupy_allocates_from_it():
    code = """
import cupy
quarry.use_in_cupy()
with cupy.cuda.Stream():
    values = cupy.zeros(1 << 20, cupy.float32)
print(quarry.stats().live_bytes)
quarry.set_allocator("pool:limit=1GiB")
try:
    cupy.empty(1 << 30)
except cupy.cuda.memory.OutOfMemoryError as error:
    print(isinstance(error, quarry.OutOfMemoryError))
"""
    assert run_python(code).stdout == "4194304\nTrue\n"


@needs_gpu
@needs("numba")
def test_numba_allocates_from_it():
    code = """
import numba.cuda
quarry.use_in_numba()
values = numba.cuda.device_array(1 << 20)
print(quarry.stats().live_bytes)
"""
    assert run_python(code).stdout == "8388608\n"


@pytest.mark.parametrize("level", ["info", "debug"])
def test_quarry_log_shows_each_allocator_that_is_made(level):
    code = "quarry.set_allocator('direct', 'host')"
    assert "direct" in run_python(code, QUARRY_LOG=level).stderr
    assert run_python(code).stderr == ""


def test_quarry_allocator_leaves_the_host_devices_strategy_alone():
    result = run_python("print(quarry.get_allocator('host'))", QUARRY_ALLOCATOR="async")
    assert result.stdout == "pool\n"


@needs_gpu
def test_quarry_allocator_sets_the_default_of_a_gpu():
    result = run_python("print(quarry.get_allocator(0))", QUARRY_ALLOCATOR="caching")
    assert result.stdout == "caching\n"
