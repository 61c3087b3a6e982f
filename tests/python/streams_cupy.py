"""Programs of several streams that are right on CuPy's pool, for stream_runner.py.

CuPy gives a freed block only to the stream that allocated it. In most of these a held stream reads
a block of ones, which is dropped meanwhile, and another stream fills a new block with sevens. They
return the values that were read.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import cupy
import quarry
from stream_runner import MIB, SAMPLES

CUDA_STREAM_NON_BLOCKING = 1

KERNELS = """
extern "C" __global__ void hold(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}

extern "C" __global__ void await_signal(const volatile int* signal, int* seen, long long cycles) {
  for (const long long start = clock64(); *signal == 0 && clock64() - start < cycles;) {}
  *seen = *signal;
}
"""


def install(way):
    if way != "native":
        quarry.use_in_cupy()


def empty_caches():
    cupy.cuda.Device().synchronize()
    cupy.get_default_memory_pool().free_all_blocks()


@functools.cache
def kernel(name):
    return cupy.RawKernel(KERNELS, name)


def hold(trial):
    kernel("hold")((1,), (1,), (cupy.int64(trial.hold_cycles),))


def await_signal(signal_address, seen_address, trial):
    """Queues a kernel that copies an int once it is not zero, or else after ten holds."""
    addresses = cupy.uint64(signal_address), cupy.uint64(seen_address)
    kernel("await_signal")((1,), (1,), (*addresses, cupy.int64(10 * trial.hold_cycles)))


def new_stream():
    return cupy.cuda.Stream(non_blocking=True)


def block(size, value):
    return cupy.full(size // 4, value, cupy.int32)


def room_for_samples():
    return block(4 * SAMPLES, 0)


def samples_of(array):
    return array[:: len(array) // SAMPLES]


def read_after_hold(samples, source, trial):
    hold(trial)
    cupy.copyto(samples, samples_of(source))


def values_in(samples):
    cupy.cuda.Device().synchronize()
    return sorted(set(samples.get().tolist()))


def fork_join(trial, size=None):
    """The block's own stream waits for both branches, but after the drop."""
    size = size or trial.large_bytes
    main, reader, writer = new_stream(), new_stream(), new_stream()
    with main:
        samples, ones = room_for_samples(), block(size, 1)
    main.synchronize()
    with reader:
        read_after_hold(samples, ones, trial)
    del ones
    with writer:
        block(size, 7)
    main.wait_event(reader.record())
    main.wait_event(writer.record())
    return values_in(samples)


def fork_join_of_64_mib(trial):
    return fork_join(trial, 64 * MIB)


def fan_out(trial):
    """Each input is made up front, and dropped as soon as one of four streams has been given it."""
    workers = [new_stream() for _ in range(4)]
    inputs = [block(32 * MIB, value) for value in range(16)]
    cupy.cuda.Device().synchronize()
    with workers[0]:
        hold(trial)
    results = []
    while inputs:
        with workers[len(results) % len(workers)]:
            results.append(inputs.pop(0) + 100)
    cupy.cuda.Device().synchronize()
    return [values_in(samples_of(result)) for result in results]


def per_thread_default_streams(trial):
    """Both threads name their streams by the same handle."""
    reader = new_stream()

    def write_on_this_threads_stream():
        with cupy.cuda.Stream.ptds as stream:
            block(trial.large_bytes, 7)
            stream.synchronize()

    with cupy.cuda.Stream.ptds as stream:
        samples, ones = room_for_samples(), block(trial.large_bytes, 1)
        stream.synchronize()
    with reader:
        read_after_hold(samples, ones, trial)
    del ones
    with ThreadPoolExecutor(1) as thread:
        thread.submit(write_on_this_threads_stream).result()
    return values_in(samples)


def external_stream_destroyed_before_its_array(trial):
    # The writer is made first. CuPy would take a later stream with the same handle for the old one.
    writer, samples = new_stream(), room_for_samples()
    cupy.cuda.Device().synchronize()
    runtime = cupy.cuda.runtime
    handle = runtime.streamCreateWithFlags(CUDA_STREAM_NON_BLOCKING)
    with cupy.cuda.ExternalStream(handle):
        ones = block(trial.large_bytes, 1)
        cupy.cuda.get_current_stream().synchronize()
        read_after_hold(samples, ones, trial)
    runtime.streamDestroy(handle)
    del ones
    with writer:
        block(trial.large_bytes, 7)
    return values_in(samples)


def new_stream_for_each_batch(_trial):
    """Returns one value of each of 200 batches, of which 32 MiB are live at a time."""

    def process(value):
        with new_stream():
            return int((block(16 * MIB, value) + 100)[-1])

    return [process(value) for value in range(200)]


def signal_from_a_stream_that_allocates(trial):
    """Returns [1] unless the signal was held up behind the kernel that waits for it."""
    waiter, sender = new_stream(), new_stream()
    signal, seen = block(4, 0), block(4, 0)
    with waiter:
        dropped = block(trial.large_bytes, 1)
    cupy.cuda.Device().synchronize()
    with waiter:
        await_signal(signal.data.ptr, seen.data.ptr, trial)
    del dropped
    with sender:
        block(trial.large_bytes, 7)
        signal.fill(1)
    return values_in(seen)
