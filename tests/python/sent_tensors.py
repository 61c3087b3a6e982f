"""Sends tensors to one child process in several ways, and writes what each scenario returns.

usage: sent_tensors.py OUTPUT.json NAME...
"""

import io
import json
import sys
import traceback
from pathlib import Path

import torch
import torch.multiprocessing

MIB = 1 << 20
HALF_A_SECOND = 1_000_000_000  # In the GPU's cycles.

held = []  # The child's.


def block(size, value):
    return torch.full((size,), value, dtype=torch.uint8, device="cuda")


def serve(pipe):
    """Calls each function that it is sent, and drops the arguments before it answers."""
    while request := pipe.recv():
        try:
            answer = request[0](*request[1:])
        except Exception:
            answer = traceback.format_exc()
        del request
        pipe.send(answer)


def hold(*tensors):
    held.extend(tensors)


def drop_all():
    torch.cuda.synchronize()
    held.clear()


def count_storages():
    saved = io.BytesIO()
    torch.save(held, saved)
    saved.seek(0)
    loaded = torch.load(saved)
    return [len({each.untyped_storage().data_ptr() for each in group}) for group in (held, loaded)]


def a_tensor_and_its_views(in_child):
    tensor = block(3 * MIB, 1)
    in_child(hold, tensor, tensor[MIB:])
    in_child(hold, tensor.view(3, MIB))
    return in_child(count_storages)


def add_one(tensor):
    extremes = [tensor.min().item(), tensor.max().item()]
    tensor.add_(1)
    return extremes


def many_in_turn(in_child):
    wrong = []
    for value in range(48):
        tensor = block([1000, 3 * MIB, 700_000, 30 * MIB, 5 * MIB][value % 5], value)
        if in_child(add_one, tensor) != [value, value] or not tensor.eq(value + 1).all():
            wrong.append(value)
        if value == 30:
            torch.cuda.empty_cache()
    return wrong


def drop_one_beside_a_busy_stream():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(HALF_A_SECOND)
    held.pop()
    return "did not wait" if not side.query() else "waited"


def dropping_one(in_child):
    in_child(hold, block(1000, 1), block(1000, 2))
    return in_child(drop_one_beside_a_busy_stream)


def memory_after_a_drop(in_child):
    for size in (1000, 3 * MIB, 100 * MIB):
        in_child(add_one, block(size, 1))
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def copy_late_on_another_stream(tensor):
    hold(torch.zeros_like(tensor))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(HALF_A_SECOND)
        held[0].copy_(tensor)


def extremes_of_the_copy():
    torch.cuda.synchronize()
    return add_one(held[0])


def a_dropped_tensor_that_a_stream_still_reads(in_child):
    in_child(copy_late_on_another_stream, block(40 * MIB, 1))
    for _ in range(2):
        torch.cuda.ipc_collect()
        block(40 * MIB, 2)
        torch.cuda.empty_cache()
    return in_child(extremes_of_the_copy)


def sum_on_the_second_gpu(tensor):
    return tensor.to("cuda:1").sum().item()


def a_copy_to_another_gpu(in_child):
    return in_child(sum_on_the_second_gpu, block(1000, 3))


def main(output, *names):
    spawn = torch.multiprocessing.get_context("spawn")
    pipe, childs_end = spawn.Pipe()
    child = spawn.Process(target=serve, args=(childs_end,), daemon=True)
    child.start()
    childs_end.close()

    def in_child(*request):
        pipe.send(request)
        return pipe.recv()

    torch.cuda.init()
    results = {"backend": torch.cuda.get_allocator_backend()}
    for name in names:
        if name == "a_copy_to_another_gpu" and torch.cuda.device_count() < 2:
            results[name] = None
            continue
        try:
            results[name] = globals()[name](in_child)
            in_child(drop_all)
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()
        except Exception:
            results[name] = traceback.format_exc()
    Path(output).write_text(json.dumps(results))
    pipe.send(None)
    child.join()
    sys.exit(child.exitcode)


if __name__ == "__main__":
    main(*sys.argv[1:])
