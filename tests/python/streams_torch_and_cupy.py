"""Programs that use both PyTorch and CuPy, for stream_runner.py.

Without Quarry each has a pool of its own, so neither gets a block that the other has dropped, not
even on the same stream.
"""

import cupy
import streams_cupy
import streams_torch
import torch


def install(way):
    streams_torch.install(way)
    streams_cupy.install(way)


def empty_caches():
    streams_torch.empty_caches()
    streams_cupy.empty_caches()


def array_on_the_stream_of_a_dropped_tensor(trial):
    reader = torch.cuda.Stream()
    samples, ones = streams_torch.room_for_samples(), streams_torch.block(trial.large_bytes, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(reader):
        streams_torch.read_after_hold(samples, ones, trial)
    del ones
    streams_cupy.block(trial.large_bytes, 7)
    return streams_torch.values_in(samples)


def tensor_on_the_stream_of_a_dropped_array(trial):
    reader = streams_cupy.new_stream()
    samples, ones = streams_cupy.room_for_samples(), streams_cupy.block(trial.large_bytes, 1)
    cupy.cuda.Device().synchronize()
    with reader:
        streams_cupy.read_after_hold(samples, ones, trial)
    del ones
    streams_torch.block(trial.large_bytes, 7)
    return streams_cupy.values_in(samples)


def signal_from_a_stream_that_allocates_a_tensor(trial):
    """Returns [1] unless the signal was held up. CuPy only launches the kernel that waits."""
    waiter, sender = torch.cuda.Stream(), torch.cuda.Stream()
    signal, seen = streams_torch.block(4, 0), streams_torch.block(4, 0)
    with torch.cuda.stream(waiter):
        dropped = streams_torch.block(trial.large_bytes, 1)
    torch.cuda.synchronize()
    with cupy.cuda.ExternalStream(waiter.cuda_stream):
        streams_cupy.await_signal(signal.data_ptr(), seen.data_ptr(), trial)
    del dropped
    with torch.cuda.stream(sender):
        streams_torch.block(trial.large_bytes, 7)
        signal.fill_(1)
    return streams_torch.values_in(seen)
