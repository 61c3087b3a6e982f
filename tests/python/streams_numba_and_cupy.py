"""Programs of several streams that are right on Numba's allocator, for stream_runner.py.

Numba frees with cuMemFree, which waits for the whole device. The memory is Numba's, and the
kernels are CuPy's, since Numba's compiler works with only some versions of NumPy.
"""

import gc

import cupy
import numpy
import quarry
from numba import cuda
from stream_runner import MIB, SAMPLES
from streams_cupy import new_stream, read_after_hold, values_in


def install(way):
    if way != "native":
        quarry.use_in_numba()


def empty_caches():
    cuda.synchronize()
    cuda.current_context().memory_manager.deallocations.clear()


def block(size, value):
    """Numba's memory, filled on CuPy's current stream. It goes when the result does."""
    array = cupy.asarray(cuda.device_array(size // 4, numpy.int32))
    array.fill(value)
    return array


def drop_while_a_stream_reads(trial, size=None):
    """A held stream reads ones, and another writes sevens. Returns the values that were read."""
    size = size or trial.large_bytes
    reader, writer = new_stream(), new_stream()
    samples, ones = block(4 * SAMPLES, 0), block(size, 1)
    cuda.synchronize()
    with reader:
        read_after_hold(samples, ones, trial)
    del ones
    gc.collect()
    with writer:
        block(size, 7)
    cuda.synchronize()
    return values_in(samples)


def drop_1_mib_while_a_stream_reads(trial):
    return drop_while_a_stream_reads(trial, MIB)
