"""Numba on Quarry."""

import gc
import subprocess
import sys

import pytest
import quarry
from frameworks import MIB, examples, needs, optional_import, run

numpy = optional_import("numpy")
pytestmark = needs("numba")


@pytest.fixture
def cuda():
    quarry.use_in_numba()
    quarry.set_allocator("pool")
    from numba import cuda

    return cuda


def test_arrays_come_from_quarry_and_go_back_with_their_last_slice(cuda):
    stream = cuda.stream()
    part = cuda.to_device(numpy.arange(MIB), stream=stream)[64:128]
    gc.collect()
    assert quarry.stats().live_bytes == 8 * MIB
    found = part.copy_to_host(stream=stream)
    stream.synchronize()
    assert found.tolist() == list(range(64, 128))
    del part
    gc.collect()
    quarry.trim()
    assert quarry.stats().reserved_bytes == 0


def test_a_drop_waits_for_the_device_only_when_numba_itself_would(cuda):
    cuda.current_context().memory_manager.deallocations.clear()
    with cuda.defer_cleanup():
        for _ in range(20):
            cuda.device_array(64 * MIB, numpy.uint8)
        gc.collect()
        assert quarry.stats().reserved_bytes >= 20 * 64 * MIB
    for _ in range(60):
        cuda.device_array(64 * MIB, numpy.uint8)
        gc.collect()
    assert quarry.stats().reserved_bytes <= 24 * 64 * MIB


def test_a_labelled_array_leaves_its_holder_at_once(cuda):
    with quarry.label("numba"):
        array = cuda.device_array(MIB, numpy.uint8)
    assert quarry.holders() == [quarry.Holder("numba", MIB, 1, MIB)]
    with cuda.defer_cleanup():
        del array
        gc.collect()
        assert quarry.holders() == [quarry.Holder("numba", 0, 0, MIB)]


def test_out_of_memory_names_the_limit_and_other_memory_still_works(cuda):
    quarry.set_allocator("pool:limit=64MiB")
    with pytest.raises(MemoryError, match="a limit of 64"):
        cuda.device_array(65 * MIB, numpy.uint8)
    assert cuda.pinned_array(10).size + cuda.device_array(0).size == 10
    assert cuda.current_context().get_memory_info().total > 0


@pytest.mark.parametrize("spec", ["direct", "caching"])
def test_memory_from_cuda_malloc_has_an_ipc_handle(cuda, spec):
    with pytest.raises(quarry.UnsupportedError, match="direct or caching"):
        cuda.device_array(MIB).get_ipc_handle()
    quarry.set_allocator(spec)
    array = cuda.device_array(MIB, numpy.uint8)
    assert cuda.current_context().get_ipc_handle(array.gpu_data).size == MIB


def test_the_target_that_is_built_into_numba_can_be_switched():
    program = """
import sys, quarry
sys.meta_path[:] = [each for each in sys.meta_path if type(each).__name__ != "NumbaCudaFinder"]
quarry.use_in_numba()
assert quarry._numba.is_installed()
"""
    assert run(program) == (0, "")


def test_it_is_too_late_once_numba_has_used_a_gpu():
    status, errors = run(
        "import quarry; from numba import cuda; cuda.device_array(1); quarry.use_in_numba()"
    )
    assert status == 1
    assert "before the first use of a GPU" in errors


def test_the_manuals_examples_run_and_exit_quietly_with_arrays_alive():
    assert run(examples("numba.cuda")) == (0, "")


@pytest.mark.parametrize("flags", [[], ["-I"]])
def test_quarry_run_serves_it_even_if_python_is_isolated(flags):
    program = """
from numba import cuda
cuda.device_array(1)
print(type(cuda.current_context().memory_manager).__module__)
"""
    command = [sys.executable, "-m", "quarry", "run", sys.executable, *flags, "-c", program]
    assert subprocess.check_output(command, text=True, timeout=120).startswith("quarry")
