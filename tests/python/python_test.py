"""The Python module by itself, on the host device."""

import asyncio
import contextlib
import contextvars
import ctypes
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import quarry
from quarry import _abi

MIB = 1 << 20


def allocate(size):
    return _abi.allocate(_abi.HOST, size, 0)


@pytest.fixture(autouse=True)
def new_pool():
    quarry.set_allocator("pool", "host")


def test_each_counter_has_its_own_name():
    quarry.set_allocator("direct", "host")
    blocks = [allocate(size) for size in (1000, 2000, 4000)]
    _abi.free(blocks.pop(), 0)
    expected = quarry.Stats(
        live_bytes=3000,
        reserved_bytes=3072,
        peak_live_bytes=7000,
        peak_reserved_bytes=7168,
        allocations=3,
        deallocations=1,
        moved_bytes=0,
    )
    assert quarry.stats("host") == expected
    for block in blocks:
        _abi.free(block, 0)


def test_trim_gives_the_cache_back():
    _abi.free(allocate(MIB), 0)
    assert quarry.stats("host").reserved_bytes >= MIB
    quarry.trim("host")
    assert quarry.stats("host").reserved_bytes == 0


def test_a_block_outlives_a_swap():
    block = allocate(5)
    ctypes.memmove(block, b"stone", 5)
    quarry.set_allocator("direct", "host")
    assert quarry.get_allocator("host") == "direct"
    assert ctypes.string_at(block, 5) == b"stone"
    _abi.free(block, 0)
    assert quarry.stats("host").deallocations == 0


def test_out_of_memory_is_a_memory_error_and_leaves_the_allocator_working():
    quarry.set_allocator("pool:limit=16MiB", "host")
    with pytest.raises(MemoryError, match="a limit of 16") as caught:
        allocate(17 * MIB)
    assert isinstance(caught.value, quarry.OutOfMemoryError)
    _abi.free(allocate(15 * MIB), 0)


def test_a_bad_spec_is_named_and_changes_nothing():
    for spec, cause in {"gravel": "gravel", "pool:cap=1": "cap", "direct\0x": "null"}.items():
        with pytest.raises(quarry.InvalidArgumentError, match=cause):
            quarry.set_allocator(spec, "host")
    assert quarry.get_allocator("host") == "pool"


def test_a_bad_device_is_named():
    for device in (-1, -2, 2**32 - 2, "cuda:0", 0.0):
        with pytest.raises(ValueError, match=str(device)):
            quarry.stats(device)
    with pytest.raises(quarry.Error, match=r"1000|driver|GPU"):
        quarry.stats(1000)


def test_importing_it_loads_neither_a_framework_nor_the_library():
    program = "import sys, quarry; print(*sys.modules, open('/proc/self/maps').read())"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert not re.search(r"\btorch\b|\bcupy\b|libquarry", loaded)


def test_a_label_ends_with_its_own_block_of_code():
    def generator():
        with quarry.label("first"):
            yield

    suspended = generator()
    next(suspended)
    with quarry.label("second"):
        suspended.close()
        block = allocate(100)
    assert quarry.holders("host") == [quarry.Holder("second", 100, 1, 100)]
    _abi.free(block, 0)


def test_labels_nest_and_name_the_holders():
    with quarry.label("model"):
        kept = allocate(100)
        with pytest.raises(ZeroDivisionError), quarry.label("décodeur"):
            _abi.free(allocate(900), 0)
            raise ZeroDivisionError
    plain = allocate(5)
    assert quarry.holders("host") == [
        quarry.Holder("model", 100, 1, 100),
        quarry.Holder("", 5, 1, 0),
        quarry.Holder("model/décodeur", 0, 0, 900),
    ]
    quarry.reset_peaks("host")
    assert quarry.stats("host").peak_live_bytes == 105
    for block in (kept, plain):
        _abi.free(block, 0)


def bytes_by_label(blocks):
    """Says who holds the blocks, and frees them."""
    found = {each.label: each.live_bytes for each in quarry.holders("host") if each.live_bytes}
    for block in blocks:
        _abi.free(block, 0)
    return found


def test_a_label_follows_its_task():
    async def request(name, size, all_have_begun):
        with quarry.label(name) if name else contextlib.nullcontext():
            await all_have_begun.wait()
            block = allocate(size)
            await all_have_begun.wait()
            return block

    async def serve():
        barrier = asyncio.Barrier(4)
        sizes = {"a": 1, "b": 20, "c": 300, "": 4000}
        return await asyncio.gather(*(request(*each, barrier) for each in sizes.items()))

    assert bytes_by_label(asyncio.run(serve())) == {"a": 1, "b": 20, "c": 300, "": 4000}


def test_a_label_passes_to_new_tasks_and_to_thread_but_not_to_other_threads():
    async def child():
        with quarry.label("child"):
            return allocate(1)

    async def parent(other_thread):
        with quarry.label("parent"):
            blocks = [other_thread.submit(allocate, 20).result()]
            blocks.append(await asyncio.to_thread(allocate, 300))
            runs_after_the_label = asyncio.create_task(child())
        return [*blocks, await runs_after_the_label, allocate(4000)]

    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(int).result()
        blocks = asyncio.run(parent(other_thread))
    assert bytes_by_label(blocks) == {"parent/child": 1, "parent": 300, "": 4020}


def test_a_label_that_ends_on_another_thread_ends_on_its_own_too():
    def generator():
        with quarry.label("abandoned"):
            yield

    suspended = generator()
    next(suspended)
    with quarry.label("kept"), ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(suspended.close).result()
        block = allocate(1)
    assert bytes_by_label([block, allocate(20)]) == {"kept": 1, "": 20}


def test_a_label_is_found_among_many_context_variables_and_not_in_an_outer_context():
    def among_many():
        for number in range(1000):
            contextvars.ContextVar(str(number)).set([number])
        with quarry.label("inner"):
            labelled = allocate(1)
        return [labelled, allocate(20)]

    with quarry.label("outer"):
        blocks = contextvars.Context().run(among_many)
    assert bytes_by_label(blocks) == {"inner": 1, "": 20}


def test_a_label_of_c_comes_after_pythons():
    with quarry.label("python"):
        _abi.library().quarry_push_label(b"c")
        block = allocate(1)
        _abi.library().quarry_pop_label()
    assert bytes_by_label([block]) == {"python/c": 1}
