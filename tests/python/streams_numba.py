"""Programs of several streams that are right on Numba's allocator, for stream_runner.py.

Numba frees with cuMemFree, which waits for the whole device.
"""

import gc

import numpy
import quarry
from numba import cuda
from stream_runner import MIB, SAMPLES

THREADS = 256


def install(way):
    if way != "native":
        quarry.use_in_numba()


def empty_caches():
    cuda.synchronize()
    cuda.current_context().memory_manager.deallocations.clear()


@cuda.jit
def fill(array, value):
    for index in range(cuda.grid(1), array.size, cuda.gridsize(1)):
        array[index] = value


@cuda.jit
def read_after_hold(samples, source, hold_ms):
    for _ in range(10 * hold_ms):
        cuda.nanosleep(100_000)
    index = cuda.grid(1)
    samples[index] = source[index * (source.size // samples.size)]


def block(size, value, stream):
    array = cuda.device_array(size // 4, numpy.int32, stream=stream)
    fill[1024, THREADS, stream](array, value)
    return array


def drop_while_a_stream_reads(trial, size=None):
    """A held stream reads ones, and another writes sevens. Returns the values that were read."""
    size = size or trial.large_bytes
    reader, writer = cuda.stream(), cuda.stream()
    samples, ones = block(4 * SAMPLES, 0, writer), block(size, 1, writer)
    writer.synchronize()
    read_after_hold[SAMPLES // THREADS, THREADS, reader](samples, ones, trial.hold_ms)
    del ones
    gc.collect()
    block(size, 7, writer)
    cuda.synchronize()
    values = samples.copy_to_host(stream=writer)
    writer.synchronize()
    return sorted(set(values.tolist()))


def drop_1_mib_while_a_stream_reads(trial):
    return drop_while_a_stream_reads(trial, MIB)
