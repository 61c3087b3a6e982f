"""What CuPy promises of its memory. promises_test.py runs it with and without Quarry."""

import copy
import gc
import io
import json
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy
import pytest
from cupy.cuda import memory, memory_hooks
from frameworks import MIB

pool = cupy.get_default_memory_pool()
LIMIT_IN_ENVIRONMENT = pool.get_limit()


@pytest.fixture(autouse=True)
def empty_pool():
    gc.collect()
    pool.set_limit(size=0)
    pool.free_all_blocks()
    assert figures() == (0, 0, 0, 0)


def figures():
    return pool.used_bytes(), pool.free_bytes(), pool.total_bytes(), pool.n_free_blocks()


def block(size):
    return cupy.empty(size, cupy.uint8)


class Recorder(cupy.cuda.MemoryHook):
    name = "Recorder"

    def __init__(self):
        self.calls = []
        self.callers = set()

    def __getattribute__(self, name):
        if not name.endswith("process"):
            return super().__getattribute__(name)

        def record(**fields):
            self.calls.append((name, fields))
            self.callers.add(sys._getframe(1).f_code.co_filename)

        return record

    def names(self):
        return [name for name, _ in self.calls]


def test_the_figures_follow_an_array_through_its_life():
    array = cupy.array(numpy.zeros(100, numpy.float32))
    assert figures() == (512, 0, 512, 0)
    view = array[1:]
    del array
    assert figures() == (512, 0, 512, 0)
    del view
    assert figures() == (0, 512, 512, 1)
    pool.free_all_blocks()
    assert figures() == (0, 0, 0, 0)


def test_a_free_block_is_reused_split_and_joined():
    block(4 * MIB)
    part = block(MIB)
    assert figures() == (MIB, 3 * MIB, 4 * MIB, 1)
    del part
    assert figures() == (0, 4 * MIB, 4 * MIB, 1)


def test_free_blocks_are_counted():
    arrays = [block(MIB) for _ in range(3)]
    arrays.clear()
    assert figures() == (0, 3 * MIB, 3 * MIB, 3)
    arrays.append(block(MIB))
    assert figures() == (MIB, 2 * MIB, 3 * MIB, 2)


def test_free_all_blocks_gives_memory_to_cuda_malloc_and_spares_live_arrays():
    kept = cupy.array(numpy.arange(1000))
    block(4096 * MIB)
    before, _ = cupy.cuda.runtime.memGetInfo()
    pool.free_all_blocks()
    after, _ = cupy.cuda.runtime.memGetInfo()
    assert after - before > 2048 * MIB
    assert kept.get().tolist() == list(range(1000))


def test_each_stream_has_its_own_free_blocks():
    first, second, unused = (cupy.cuda.Stream() for _ in range(3))
    with first:
        block(512 * MIB)
    with second:
        block(512 * MIB)
    pool.free_all_blocks(stream=unused)
    assert figures() == (0, 1024 * MIB, 1024 * MIB, 2)
    pool.free_all_blocks(stream=first)
    assert figures() == (0, 512 * MIB, 512 * MIB, 1)
    pool.free_all_blocks(second)
    assert figures() == (0, 0, 0, 0)


def test_the_deprecated_free_all_free_works():
    block(MIB)
    with pytest.warns(DeprecationWarning, match="free_all_blocks"):
        pool.free_all_free()
    assert pool.total_bytes() == 0


def test_malloc_takes_any_whole_number_and_its_memory_can_be_freed_early():
    pointer = pool.malloc(size=numpy.int64(1024))
    assert (pointer.mem.size, pointer.device_id, pointer.mem.identity) == (1024, 0, "Memory")
    assert pointer.ptr == pointer.mem.ptr
    assert pointer.ptr % 512 == 0
    pointer.mem.free()
    pointer.mem.free()
    assert (pointer.mem.ptr, pool.used_bytes()) == (0, 0)
    assert pool.malloc(0).ptr == 0
    with pytest.raises(OverflowError):
        pool.malloc(-1)
    for arguments, keywords in [(["much"], {}), ([], {}), ([1, 2], {}), ([], {"bytes": 1})]:
        with pytest.raises(TypeError):
            pool.malloc(*arguments, **keywords)


def test_the_environment_sets_the_first_limit():
    assert int(cupy.cuda.runtime.memGetInfo()[1] / 2) == LIMIT_IN_ENVIRONMENT


def test_a_limit_is_a_size_or_a_fraction():
    pool.set_limit(size=MIB)
    assert pool.get_limit() == MIB
    pool.set_limit(fraction=0.25)
    assert pool.get_limit() == int(cupy.cuda.runtime.memGetInfo()[1] / 4)
    pool.set_limit()
    assert pool.get_limit() == 0
    for wrong in ({"size": -1}, {"fraction": 1.5}, {"size": 1, "fraction": 0.5}):
        with pytest.raises(ValueError, match=r"size|fraction"):
            pool.set_limit(**wrong)


def test_arrays_fill_the_limit_to_the_byte_and_no_further():
    pool.set_limit(size=4 * MIB)
    arrays = [block(3 * MIB), block(MIB)]
    with pytest.raises(memory.OutOfMemoryError) as caught:
        block(1)
    assert str(caught.value) == (
        "Out of memory allocating 512 bytes "
        "(allocated so far: 4,194,304 bytes, limit set to: 4,194,304 bytes)."
    )
    arrays.pop()
    assert block(MIB).size == MIB


def test_the_limit_takes_back_other_streams_blocks_and_garbage(request):
    gc.disable()
    request.addfinalizer(gc.enable)
    pool.set_limit(size=8 * MIB)
    with cupy.cuda.Stream():
        block(4 * MIB)
    cycle = [block(4 * MIB)]
    cycle.append(cycle)
    del cycle
    assert block(8 * MIB).size == pool.total_bytes()


def test_threads_together_stay_within_the_limit():
    pool.set_limit(size=16 * MIB)
    start = threading.Barrier(4)

    def fill(_):
        arrays = []
        start.wait()
        with pytest.raises(memory.OutOfMemoryError):
            arrays.extend(block(MIB) for _ in range(17))
        return arrays

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(fill, range(4)))
    assert pool.used_bytes() == sum(map(len, results)) * MIB <= 16 * MIB


@pytest.mark.parametrize("limit", [0, MIB])
def test_out_of_memory_keeps_its_type_and_message_when_pickled(limit):
    pool.set_limit(size=limit)
    pattern = r"^Out of memory allocating 1,099,511,627,776 bytes \(allocated so far: 0 bytes"
    with pytest.raises(memory.OutOfMemoryError, match=pattern) as caught:
        block(1 << 40)
    error = caught.value
    assert isinstance(error, MemoryError)
    for again in (pickle.loads(pickle.dumps(error)), copy.copy(error)):
        assert (type(again), str(again)) == (type(error), str(error))
    assert figures() == (0, 0, 0, 0)


def test_other_allocators_take_the_pools_place_and_give_it_back():
    assert isinstance(pool, cupy.cuda.MemoryPool)
    assert cupy.cuda.get_allocator() == pool.malloc
    assert cupy.cuda.get_allocator().__self__ is pool
    other = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(other.malloc):
        arrays = [block(MIB)]
        with cupy.cuda.using_allocator(pool.malloc):
            arrays.append(block(2 * MIB))
    cupy.cuda.set_allocator(None)
    arrays.append(block(4 * MIB))
    cupy.cuda.set_allocator(pool.malloc)
    arrays.append(block(8 * MIB))
    assert (other.used_bytes(), pool.used_bytes()) == (MIB, 10 * MIB)


def test_another_pool_can_be_built_on_it():
    outer = cupy.cuda.MemoryPool(pool.malloc)
    outer.malloc(MIB)
    assert (outer.free_bytes(), pool.used_bytes()) == (MIB, MIB)
    outer.free_all_blocks()
    assert pool.used_bytes() == 0


def test_a_hook_is_told_each_step_from_the_programs_own_line():
    with Recorder() as hook:
        pointer = pool.malloc(100)
        address, identity = pointer.ptr, id(pointer.mem)
        del pointer
    both = {"device_id": 0, "mem_size": 512}
    placed = both | {"mem_ptr": address, "pmem_id": identity}
    assert hook.calls == [
        ("malloc_preprocess", both | {"size": 100}),
        ("alloc_preprocess", both),
        ("alloc_postprocess", both | {"mem_ptr": address}),
        ("malloc_postprocess", placed | {"size": 100}),
        ("free_preprocess", placed),
        ("free_postprocess", placed),
    ]
    assert hook.callers == {__file__}


def test_a_hook_sees_no_alloc_for_a_reused_block_and_nothing_of_other_threads():
    block(MIB)
    with Recorder() as hook, ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: block(1).size).result()
        kept = block(MIB)
    del kept
    assert hook.names() == ["malloc_preprocess", "malloc_postprocess"]


def test_a_hook_sees_a_failure_as_a_null_pointer():
    with Recorder() as hook, pytest.raises(memory.OutOfMemoryError):
        block(1 << 40)
    assert hook.names()[-2:] == ["alloc_postprocess", "malloc_postprocess"]
    assert [fields["mem_ptr"] for _, fields in hook.calls[-2:]] == [0, 0]
    assert hook.calls[-1][1]["pmem_id"] == 0


@pytest.mark.parametrize("step", ["malloc_preprocess", "alloc_preprocess", "malloc_postprocess"])
def test_a_hook_can_refuse_a_request(step):
    def refuse(**_fields):
        raise PermissionError

    hook = cupy.cuda.MemoryHook()
    setattr(hook, step, refuse)
    with hook, pytest.raises(PermissionError):
        block(MIB)
    assert pool.used_bytes() == 0


def test_an_exception_survives_the_frees_that_it_causes():
    with Recorder() as hook, pytest.raises(ZeroDivisionError):
        print(block(1), 1 / 0)
    assert hook.names()[-1] == "free_postprocess"


def test_the_debug_hook_prints_each_step():
    output = io.StringIO()
    with memory_hooks.DebugPrintHook(output):
        block(24)
    rows = map(json.loads, output.getvalue().splitlines())
    steps = [(row["hook"], row["mem_size"]) for row in rows]
    assert steps == [("alloc", 512), ("malloc", 512), ("free", 512)]


def test_the_line_profile_ends_at_the_programs_own_line():
    with memory_hooks.LineProfileHook() as hook:
        for _ in range(2):
            pool.malloc(2048)
    report = io.StringIO()
    hook.print_report(report)
    lines = report.getvalue().splitlines()
    assert lines[0] == "_root (4.00KB, 2.00KB)"
    assert lines[-1].endswith("at_the_programs_own_line (4.00KB, 2.00KB)")
