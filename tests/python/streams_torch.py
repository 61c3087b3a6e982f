"""Programs of several streams that are right on PyTorch's allocator, for stream_runner.py.

PyTorch gives a freed block only to the stream that allocated it, and waits for the whole device
before it unmaps one. In most of these a held stream reads a block of ones, which is dropped
meanwhile, and another stream fills a new block with sevens. They return the values that were read.
"""

import contextlib
import functools
import math
import os

import quarry
import torch
import torch_callbacks
from stream_runner import MIB, SAMPLES

CAP_BYTES = 1024 * MIB


def install(way):
    if way == "quarry":
        quarry.use_in_torch()
    elif way == "callbacks":
        torch_callbacks.install()
    backend = torch.cuda.get_allocator_backend()
    assert backend == ("pluggable" if way == "callbacks" else way), f"PyTorch is on {backend}"


def empty_caches():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def block(size, value):
    return torch.full((size // 4,), value, dtype=torch.int32, device="cuda")


def room_for_samples():
    return block(4 * SAMPLES, 0)


def read_after_hold(samples, source, trial):
    torch.cuda._sleep(trial.hold_cycles)
    samples.copy_(source[:: len(source) // SAMPLES])


def values_in(samples):
    torch.cuda.synchronize()
    return sorted(set(samples.tolist()))


def fork_join(trial, size=None):
    """The main stream waits for both branches before it allocates again, but after the drop."""
    size = size or trial.large_bytes
    main, reader, writer = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    samples, ones = room_for_samples(), block(size, 1)
    main.synchronize()
    with torch.cuda.stream(reader):
        read_after_hold(samples, ones, trial)
    del ones
    with torch.cuda.stream(writer):
        block(size, 7)
    main.wait_stream(reader)
    main.wait_stream(writer)
    return values_in(samples)


def fork_join_of_64_mib(trial):
    return fork_join(trial, 64 * MIB)


def fork_join_of_512_kib(trial):
    return fork_join(trial, MIB // 2)


def two_prefetchers(trial):
    """Each waits for the main stream before it allocates, which stands in for record_stream."""
    main, first, second = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    on_host = torch.tensor([1, 7], dtype=torch.int32).pin_memory()

    def prefetch(stream, index):
        with torch.cuda.stream(stream):
            value = on_host.to("cuda", non_blocking=True)[index]
            return value.expand(trial.large_bytes // 4).contiguous()

    samples = room_for_samples()
    first.wait_stream(main)
    batch = prefetch(first, 0)
    main.wait_stream(first)
    main.synchronize()
    second.wait_stream(main)
    read_after_hold(samples, batch, trial)
    del batch
    prefetch(second, 1)
    first.wait_stream(main)
    main.wait_stream(second)
    return values_in(samples)


def record_stream(trial):
    """The block's own stream allocates again without waiting for the reader."""
    reader = torch.cuda.Stream()
    samples, ones = room_for_samples(), block(trial.large_bytes, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(reader):
        read_after_hold(samples, ones, trial)
    ones.record_stream(reader)
    del ones
    block(trial.large_bytes, 7)
    return values_in(samples)


def record_stream_for_one_of_two_readers(trial):
    """The main stream waits for the other reader, before it allocates again."""
    recorded, awaited, writer = (torch.cuda.Stream() for _ in range(3))
    early, late, ones = room_for_samples(), room_for_samples(), block(trial.large_bytes, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(recorded):
        early.copy_(ones[:SAMPLES])
    with torch.cuda.stream(awaited):
        read_after_hold(late, ones, trial)
    ones.record_stream(recorded)
    del ones
    with torch.cuda.stream(writer):
        block(trial.large_bytes, 7)
    torch.cuda.current_stream().wait_stream(awaited)
    return sorted({*values_in(early), *values_in(late)})


def read_during(trial, disturb):
    """Drops half the cap while it is still to be read, and calls `disturb` on a third stream."""
    reader, third = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.set_per_process_memory_fraction(CAP_BYTES / torch.cuda.mem_get_info()[1])
    samples, ones = room_for_samples(), block(CAP_BYTES // 2, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(reader):
        read_after_hold(samples, ones, trial)
    del ones
    with torch.cuda.stream(third):
        disturb()
    values = values_in(samples)
    torch.cuda.set_per_process_memory_fraction(1.0)
    return values


def request_that_needs_the_dropped_memory(trial):
    return read_during(trial, lambda: block(CAP_BYTES * 3 // 4, 7))


def unmap_under_pressure(trial):
    # It is within the cap, but not once it is rounded up to whole pages.
    def ask_for_nearly_all():
        with contextlib.suppress(torch.OutOfMemoryError):
            block(CAP_BYTES - MIB, 7)

    return read_during(trial, ask_for_nearly_all)


def unmap_under_a_mem_pool(trial):
    pool = torch.cuda.MemPool()

    # PyTorch's own allocator may refuse it, since it does not empty its cache for a MemPool.
    def ask_the_pool():
        with torch.cuda.use_mem_pool(pool), contextlib.suppress(torch.OutOfMemoryError):
            block(CAP_BYTES * 3 // 4, 7)

    return read_during(trial, ask_the_pool)


def unmap_by_empty_cache(trial):
    return read_during(trial, torch.cuda.empty_cache)


@functools.cache
def lasting_green_context():
    from torch.cuda.green_contexts import GreenContext

    return GreenContext.create(min(32, torch.cuda.get_device_properties().multi_processor_count), 0)


@contextlib.contextmanager
def in_green_context():
    """Yields a stream of the primary context. The current stream is the green context's own 0."""
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    lasting_green_context().set_context()
    yield side
    side.synchronize()
    torch.cuda.current_stream().synchronize()
    lasting_green_context().pop_context()


def green_context(trial):
    with in_green_context() as side:
        samples, ones = room_for_samples(), block(trial.large_bytes, 1)
        torch.cuda.current_stream().synchronize()
        read_after_hold(samples, ones, trial)
        del ones
        with torch.cuda.stream(side):
            block(trial.large_bytes, 7)
    return values_in(samples)


def green_context_with_record_stream(trial):
    with in_green_context() as side:
        samples = room_for_samples()
        with torch.cuda.stream(side):
            ones = block(trial.large_bytes, 1)
        side.synchronize()
        read_after_hold(samples, ones, trial)
        ones.record_stream(torch.cuda.current_stream())
        del ones
        with torch.cuda.stream(side):
            block(trial.large_bytes, 7)
    return values_in(samples)


@functools.cache
def start_process_group():
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(0)
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)


def train(trial, distribute):
    """Returns the losses, and the sum of the bits of each weight.

    The prefetcher loads the next batch while the optimizer's step is held back. It keeps its
    batches, so it always wants memory, and the gradients that were just dropped are of its size.
    """
    width, layers, parts, steps = 4096, 4, 8, 3
    start_process_group()
    torch.manual_seed(0)
    with torch.device("cuda"):
        linear = functools.partial(torch.nn.Linear, width, width, bias=False)
        model = torch.nn.Sequential(
            *(torch.nn.Sequential(linear(), torch.nn.GELU()) for _ in range(layers))
        )
    model = distribute(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    main, prefetcher = torch.cuda.current_stream(), torch.cuda.Stream()
    rows = torch.randn(steps + 1, parts, width).pin_memory()
    loaded, losses = [], []

    def prefetch(step):
        with torch.cuda.stream(prefetcher):
            for row in rows[step]:
                loaded.append(row.to("cuda", non_blocking=True).expand(width, width).contiguous())
                loaded[-1].record_stream(main)
                prefetcher.synchronize()

    prefetch(0)
    for step in range(steps):
        batch = torch.cat([part[:8] for part in loaded[-parts:]])
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        losses.append(loss.item())
        torch.cuda._sleep(trial.hold_cycles)
        optimizer.step()
        optimizer.zero_grad()
        prefetch(step + 1)

    assert all(map(math.isfinite, losses)), f"the losses are {losses}"
    weights = [getattr(each, "_local_tensor", each).detach() for each in model.parameters()]
    return losses, [each.view(torch.int32).sum().item() for each in weights]


def fsdp2_with_a_prefetcher(trial):
    """FSDP2 makes the gradients on a stream of its own, and the main stream reads them."""
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        for module in [*model, model]:
            fully_shard(module)
        return model

    return train(trial, shard)


def ddp_with_a_prefetcher(trial):
    return train(trial, torch.nn.parallel.DistributedDataParallel)
