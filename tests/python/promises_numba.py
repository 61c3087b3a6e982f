"""What Numba promises of its memory. promises_test.py runs it with and without Quarry."""

import contextlib
import ctypes
import gc
import pickle
import threading
import time

import numpy
import pytest
import quarry
from cuda import pathfinder
from frameworks import MIB
from numba import cuda
from numba.cuda.cudadrv import driver

LARGE = 4096 * MIB
CUDA_ERROR_OUT_OF_MEMORY = 2

runtime = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cudart").abs_path)


@pytest.fixture
def manager():
    gc.collect()
    found = cuda.current_context().memory_manager
    found.deallocations.clear()
    return found


def block(size):
    return cuda.device_array(size, numpy.uint8)


def free_bytes_of_device():
    """Asks the runtime, which starts the device again if it was reset."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    assert runtime.cudaSetDevice(0) == 0
    assert runtime.cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total)) == 0
    return free.value


def comes_back(free_before):
    """Whether most of a large block comes back to the device within two seconds."""
    deadline = time.monotonic() + 2
    while free_bytes_of_device() < free_before + LARGE / 2:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


@contextlib.contextmanager
def busy_device():
    """Holds a stream in a host function, and fails if anything has waited for that."""
    libc, libcuda = ctypes.CDLL(None), ctypes.CDLL("libcuda.so.1")
    semaphore = (ctypes.c_long * 8)()
    libc.sem_init(semaphore, 0, 0)
    stream = cuda.stream()
    handle = ctypes.c_void_p(int(stream.handle))
    assert libcuda.cuLaunchHostFunc(handle, libc.sem_wait, semaphore) == 0
    has_timed_out = threading.Event()
    ends_a_wait = threading.Timer(3, lambda: (has_timed_out.set(), libc.sem_post(semaphore)))
    ends_a_wait.start()
    try:
        yield
        assert not has_timed_out.is_set()
    finally:
        ends_a_wait.cancel()
        libc.sem_post(semaphore)
        stream.synchronize()


def test_out_of_memory_is_an_api_error_that_can_be_pickled(manager):
    pattern = "Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY"
    with pytest.raises(driver.CudaAPIError, match=pattern) as caught:
        block(1 << 40)
    error = caught.value
    again = pickle.loads(pickle.dumps(error))
    assert (type(again), str(again), again.code) == (type(error), str(error), error.code)
    assert error.code == CUDA_ERROR_OUT_OF_MEMORY
    assert block(MIB).size == MIB


def test_a_failed_request_first_carries_out_the_pending_frees(manager):
    block(MIB)
    assert len(manager.deallocations) == 1
    with pytest.raises(driver.CudaAPIError):
        block(1 << 40)
    assert len(manager.deallocations) == 0


def test_memory_lasts_until_its_last_view_has_gone(manager):
    view = cuda.to_device(numpy.arange(1000))[10:12]
    manager.deallocations.clear()
    other = cuda.to_device(numpy.zeros(1000, int))
    assert view.copy_to_host().tolist() == [10, 11]
    assert other.gpu_data.device_pointer_value % 256 == 0


def test_initialize_may_be_called_again(manager):
    array = cuda.to_device(numpy.arange(5))
    manager.initialize()
    assert array.copy_to_host().tolist() == list(range(5))
    assert manager.interface_version == 1


def test_free_memory_falls_with_an_array_and_rises_with_its_free(manager):
    before = manager.get_memory_info()
    array = block(LARGE)
    assert manager.get_memory_info().free < before.free - LARGE / 2
    del array
    manager.deallocations.clear()
    assert before.free - LARGE / 2 < manager.get_memory_info().free <= before.total


@pytest.mark.parametrize("label", ["", "named"])
def test_no_del_waits_for_the_device_inside_defer_cleanup(manager, label):
    with quarry.label(label) if label else contextlib.nullcontext():
        arrays = [block(8 * MIB) for _ in range(30)]
    with cuda.defer_cleanup(), busy_device():
        with cuda.defer_cleanup():
            arrays.pop()
        arrays.clear()
    assert len(manager.deallocations) == 30


def test_nor_do_the_first_few_outside_it(manager):
    with quarry.label("named"):
        arrays = [block(64 * MIB) for _ in range(3)]
    with busy_device():
        arrays.clear()


def test_a_program_that_waits_for_all_threads_finds_only_its_own(manager):
    block(MIB)
    assert [each for each in threading.enumerate() if not isinstance(each, threading.Timer)] == [
        threading.main_thread()
    ]


def test_host_and_managed_memory_work(manager):
    for make in (cuda.pinned_array, cuda.mapped_array, cuda.managed_array):
        assert make(10).size == 10


@pytest.mark.parametrize("is_alive", [False, True])
def test_a_reset_of_the_context_frees_everything(manager, is_alive):
    cuda.current_context().reset()
    arrays = [block(LARGE)]
    before = free_bytes_of_device()
    if not is_alive:
        arrays.clear()
    cuda.current_context().reset()
    assert free_bytes_of_device() > before + LARGE / 2


def test_close_frees_everything_and_numba_starts_again(manager):
    array = block(LARGE)
    before = free_bytes_of_device()
    cuda.close()
    assert free_bytes_of_device() > before + LARGE / 2
    del array
    assert cuda.to_device(numpy.arange(5)).copy_to_host().tolist() == list(range(5))


def test_cuda_device_reset_frees_everything(manager):
    array = block(LARGE)
    before = free_bytes_of_device()
    assert runtime.cudaDeviceReset() == 0
    assert comes_back(before)
    # Numba would free the array's address again, and fail.
    array.gpu_data._finalizer.detach()
