"""Ordinary uses of PyTorch. Each asserts what must hold, and returns figures to compare.

usage: torch_scenarios.py OUTPUT.json NAME...
"""

import ctypes
import gc
import json
import pickle
import sys
import traceback
from pathlib import Path

import torch
import torch.multiprocessing

MIB = 1 << 20


def block(size, value=0):
    return torch.full((size,), value, dtype=torch.uint8, device="cuda")


def cudnn_benchmark():
    layer = torch.nn.Conv2d(16, 16, 3).double()
    images = torch.randn(8, 16, 32, 32, dtype=torch.double)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        expected = layer(images)
        found = layer.cuda()(images.cuda())
        found.sum().backward()
    torch.testing.assert_close(found.cpu(), expected)
    return list(found.shape)


def caching_switched_with_tensors_alive():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        pooled = block(MIB, 1)
    torch.cuda.memory.caching_allocator_enable(False)
    try:
        uncached = block(MIB, 2)
        values = [pooled[-1].item(), uncached[-1].item()]
        del pooled
    finally:
        torch.cuda.memory.caching_allocator_enable(True)
    del uncached
    return values


def empty_cache_beside_an_undeclared_stream():
    values, side = block(256 * MIB, 1), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        largest = values.max()
    del values
    torch.cuda.empty_cache()
    side.synchronize()
    return largest.item()


def statistics():
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    before = torch.cuda.memory_stats()
    kept = [block(1000), block(20 * MIB)]
    block(40 * MIB)
    after = torch.cuda.memory_stats()
    assert after["reserved_bytes.all.peak"] >= before["allocated_bytes.all.current"] + 60 * MIB
    assert after["reserved_bytes.all.allocated"] >= 40 * MIB
    assert after["num_device_alloc"] > 0
    assert "Allocated memory" in torch.cuda.memory_summary()
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert torch.cuda.max_memory_reserved() == torch.cuda.memory_reserved()
    del kept
    kinds = ("allocation.", "allocated_bytes.", "active.", "active_bytes.", "requested_bytes.")
    return sorted(after), {key: after[key] - before[key] for key in after if key.startswith(kinds)}


def memory_fraction():
    assert torch.cuda.get_per_process_memory_fraction() == 1
    torch.cuda.set_per_process_memory_fraction(0.01)
    try:
        fraction = torch.cuda.get_per_process_memory_fraction()
        ooms = torch.cuda.memory_stats()["num_ooms"]
        try:
            block(int(0.011 * torch.cuda.mem_get_info()[1]))
        except torch.OutOfMemoryError:
            return round(fraction, 6), torch.cuda.memory_stats()["num_ooms"] - ooms
        raise AssertionError("the fraction was passed")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def accelerator():
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    block(200 * MIB)
    reserved = torch.accelerator.memory_reserved()
    torch.accelerator.empty_cache()
    assert torch.accelerator.memory_reserved() <= reserved - 150 * MIB
    return torch.accelerator.max_memory_allocated() - before


def reduce_overhead():
    def model(x):
        y = (x * 2).sin()
        torch._dynamo.graph_break()
        return (y + 1).cos(), y.sum(0)

    compiled = torch.compile(model, mode="reduce-overhead", backend="inductor")
    for _ in range(5):
        x = torch.randn(1024, 1024, device="cuda", requires_grad=True)
        torch.compiler.cudagraph_mark_step_begin()
        found = compiled(x)
        torch.testing.assert_close(found, model(x), atol=1e-3, rtol=1e-3)
        (found[0].sum() + found[1].sum()).backward()
    pools = {tuple(segment["segment_pool_id"]) for segment in torch.cuda.memory_snapshot()}
    torch._dynamo.reset()
    return len(pools - {(0, 0)})


def mem_pool():
    pool = torch.cuda.MemPool()
    before = torch.cuda.memory_allocated()
    with torch.cuda.use_mem_pool(pool):
        inside = block(20 * MIB, 3)
    outside = block(20 * MIB, 4)
    assert inside.eq(3).all() and outside.eq(4).all()
    inside.record_stream(torch.cuda.Stream())
    sizes = [segment["allocated_size"] for segment in pool.snapshot()]
    return sizes, torch.cuda.memory_allocated() - before


def graphs_in_one_pool():
    source, result = block(20 * MIB), block(20 * MIB)
    pool, graphs = torch.cuda.graph_pool_handle(), [torch.cuda.CUDAGraph() for _ in range(10)]
    for step, graph in enumerate(graphs):
        with torch.cuda.graph(graph, pool=pool):
            result.copy_(source + 1 + step)
    bystander = block(20 * MIB, 99)
    graphs[4].replay()
    assert result.eq(5).all() and bystander.eq(99).all()
    return sum(
        each["total_size"]
        for each in torch.cuda.memory_snapshot()
        if each["segment_pool_id"] == pool
    )


def profiler():
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        block(20 * MIB)
    [empty] = [event for event in profile.key_averages() if event.key == "aten::empty"]
    return empty.self_device_memory_usage


def history():
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        kept = block(20 * MIB)
        block(1000)
        snapshot = pickle.loads(pickle.dumps(torch.cuda.memory._snapshot()))
    finally:
        torch.cuda.memory._record_memory_history(None)
    assert "<html" in torch.cuda._memory_viz.trace_plot(snapshot)
    assert torch.cuda._memory_viz.segsum(snapshot)
    segments = snapshot["segments"]
    assert sum(each["total_size"] for each in segments) == torch.cuda.memory_reserved()
    assert sum(each["allocated_size"] for each in segments) == torch.cuda.memory_allocated()
    [own] = [b for each in segments for b in each["blocks"] if b["address"] == kept.data_ptr()]
    events = [each for each in snapshot["device_traces"][0] if "segment" not in each["action"]]
    return own["frames"][0]["name"], [(each["action"], each["size"]) for each in events]


def double_and_answer(inbox, outbox):
    received = inbox.get()
    received.mul_(2)
    torch.cuda.synchronize()
    own = received + 1
    outbox.put(own)
    del received
    inbox.get()


def sending_and_receiving():
    spawn = torch.multiprocessing.get_context("spawn")
    inbox, outbox = spawn.Queue(), spawn.Queue()
    worker = spawn.Process(target=double_and_answer, args=(inbox, outbox), daemon=True)
    worker.start()
    sent = block(30 * MIB, 3)
    inbox.put(sent[MIB:])
    answer = outbox.get(timeout=60)
    sums = sent.sum().item(), answer.sum().item()
    del answer
    inbox.put(None)
    worker.join()
    return sums, worker.exitcode


def copy_between_gpus():
    if torch.cuda.device_count() < 2:
        return None
    return block(30 * MIB, 3).to("cuda:1").to("cuda:0").sum().item()


def tensor_that_outlives_its_external_stream():
    handle = ctypes.c_void_p()
    torch.cuda.check_error(torch.cuda.cudart().cudaStreamCreate(ctypes.addressof(handle)))
    before = torch.cuda.memory_allocated()
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        tensor = block(20 * MIB, 1)
    torch.cuda.synchronize()
    torch.cuda.check_error(torch.cuda.cudart().cudaStreamDestroy(handle.value))
    held = torch.cuda.memory_allocated() - before
    del tensor
    return held, torch.cuda.memory_allocated() - before


def main(output, *names):
    results = {"backend": torch.cuda.get_allocator_backend()}
    block(1)
    for name in names:
        gc.collect()
        torch.cuda.empty_cache()
        try:
            results[name] = {"value": globals()[name]()}
        except Exception:
            results[name] = {"error": traceback.format_exc()}
    Path(output).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
