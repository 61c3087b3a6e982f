"""CuPy's default pool, served by Quarry. cupy.cpp has its `malloc`. Importing this imports CuPy."""

import ctypes
import functools
import gc
import os
import struct
import sys
import threading
from collections import defaultdict
from ctypes import c_size_t, c_void_p, py_object
from typing import Any

import cupy
from cupy.cuda import memory, memory_hook, runtime

from quarry import _abi, _errors
from quarry._allocators import stats

_PER_THREAD_STREAM = 2

# CuPy's own methods still answer for the arrays that were made earlier.
_Own = memory.MemoryPool
_pool = cupy.get_default_memory_pool()


class OutOfMemoryError(memory.OutOfMemoryError, _errors.OutOfMemoryError):  # type: ignore[misc]
    """Caught as either library's exception. Its message is CuPy's, and then Quarry's account."""

    def __init__(self, size: int, total: int, limit: int = 0, account: str = "") -> None:
        super().__init__(size, total, limit)
        self._parts = size, total, limit, account
        self.args = (f"{self} {account}".rstrip(),)

    def __reduce__(self) -> tuple[Any, ...]:
        return _errors.rebuild, ("cupy", __name__, self._parts), self.__dict__


class _Figures(ctypes.Structure):
    """As `CupyFigures` in cupy.cpp, which counts in it."""

    _fields_ = tuple(
        (name, c_size_t) for name in ("used_bytes", "free_bytes", "used_blocks", "acquired_blocks")
    )

    def free_blocks(self) -> int:
        return max(int(self.acquired_blocks - self.used_blocks), 1) if self.free_bytes else 0

    def forget_free_blocks(self) -> None:
        self.free_bytes, self.acquired_blocks = 0, self.used_blocks


# By device, and then by the stream's handle, as in CuPy's own pool.
_figures: dict[int, dict[int, _Figures]] = _abi.keep_for_ever(defaultdict(dict))


def _figures_of_device() -> dict[int, _Figures]:
    return _figures[runtime.getDevice()].copy()


def _handle_of(stream: Any) -> int:  # noqa: ANN401
    # With this variable CuPy runs the work of its null stream on the per-thread one.
    if stream.ptr == 0 and int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0")):
        return _PER_THREAD_STREAM
    return int(stream.ptr)


class _OpenStreams:
    """The streams that have had arrays. Each is kept alive while it has some, and until a sweep."""

    def __init__(self) -> None:
        # Both are by a key that `malloc` makes from the stream's identity and the device.
        self.addresses: dict[int, int] = {}
        self._streams: dict[int, object] = {}
        self._count_after_sweep = 0
        self._sweeping = threading.Lock()

    def open(self, key: int, stream: Any) -> int:  # noqa: ANN401
        if len(self._streams) > 2 * self._count_after_sweep and self._sweeping.acquire(False):
            try:
                self._close_unused()
            finally:
                self._sweeping.release()
        device, handle = runtime.getDevice(), _handle_of(stream)
        owns_it = (
            type(stream) is cupy.cuda.Stream
            and getattr(stream, "_foreign_stream_ref", None) is None
        )
        figures = ctypes.byref(_figures[device].setdefault(handle, _Figures()))
        opened = c_void_p()
        status = _abi.library().quarry_python_open_stream(device, handle, owns_it, figures, opened)
        if status != 0:
            _raise_unless_out_of_memory(_abi.error_of(status))
            _abi.check(status)
        self._streams[key] = stream
        return self.addresses.setdefault(key, opened.value or 0)

    def _close_unused(self) -> None:
        held_by_a_dict_alone = {0: object()}
        for key, address in self.addresses.copy().items():
            if sys.getrefcount(self._streams[key]) != sys.getrefcount(held_by_a_dict_alone[0]):
                continue
            if _abi.library().quarry_python_close_stream(address):
                del self.addresses[key], self._streams[key]
        self._count_after_sweep = len(self._streams)


class MemoryPool(memory.MemoryPool):  # type: ignore[misc]
    """The class that CuPy's default pool is given. It keeps CuPy's `set_limit` and `get_limit`."""

    __slots__ = ()

    def used_bytes(self) -> int:
        used = sum(each.used_bytes for each in _figures_of_device().values())
        return int(_Own.used_bytes(self) + used)

    def free_bytes(self) -> int:
        return int(_Own.free_bytes(self)) + _free_bytes_in_quarry()

    def total_bytes(self) -> int:
        return self.used_bytes() + self.free_bytes()

    def n_free_blocks(self) -> int:
        figures = _figures_of_device().values() if _free_bytes_in_quarry() else ()
        return int(_Own.n_free_blocks(self)) + sum(each.free_blocks() for each in figures)

    def free_all_blocks(self, stream: object = None) -> None:
        _Own.free_all_blocks(self, stream)
        by_handle = _figures_of_device()
        chosen = [
            figures
            for handle, figures in by_handle.items()
            if stream is None or handle == _handle_of(stream)
        ]
        if not chosen:
            return
        for figures in chosen:
            figures.forget_free_blocks()
        kept_bytes = sum(each.free_bytes for each in by_handle.values())
        _abi.check(_abi.library().quarry_python_trim_to(runtime.getDevice(), kept_bytes))


def _free_bytes_in_quarry() -> int:
    freed: int = sum(each.free_bytes for each in _figures_of_device().values())
    if freed == 0:
        return 0
    # Since then, another library or a trim may have taken them.
    now = stats(runtime.getDevice())
    return min(freed, max(now.reserved_bytes - now.live_bytes, 0))


def _enforce_limit(size: int) -> None:
    """Makes room for a request that the figures already count as used, or refuses it."""
    limit = _pool.get_limit()
    if limit == 0:
        return

    def fits() -> bool:
        held = sum(each.used_bytes + each.free_bytes for each in _figures_of_device().values())
        return bool(_Own.total_bytes(_pool) + held <= limit)

    if size <= limit:
        if not fits():
            _pool.free_all_blocks()
        if not fits():
            gc.collect()
            _pool.free_all_blocks()
    if not fits():
        raise OutOfMemoryError(size, _pool.total_bytes() - size, limit)


def _raise_unless_out_of_memory(error: _errors.Error) -> None:
    if not isinstance(error, _errors.OutOfMemoryError):
        runtime.memGetInfo()  # If the device has failed, this raises CuPy's own exception.
        raise error


def _handle_failure(status: int, earlier_failures: int, size: int) -> None:
    """Returns if the request is to be tried again."""
    error = _abi.error_of(status)
    _raise_unless_out_of_memory(error)
    if earlier_failures != 0:
        raise OutOfMemoryError(size, _pool.total_bytes() - size, _pool.get_limit(), str(error))
    gc.collect()
    _Own.free_all_blocks(_pool)


_streams = _OpenStreams()

# In the order of `CupyLinks` in cupy.cpp.
_LINKS = {
    "no_arguments": (),
    "base_memory": memory.BaseMemory,
    "memory_pointer": memory.MemoryPointer,
    "own_malloc": _Own.malloc,
    "get_device": runtime.getDevice,
    "get_current_stream": cupy.cuda.get_current_stream,
    "get_memory_hooks": memory_hook.get_memory_hooks,
    "open_streams": _streams.addresses,
    "open_stream": _streams.open,
    "enforce_limit": _enforce_limit,
    "handle_failure": _handle_failure,
}


def _has_the_fields_of_cupy_cpp() -> bool:
    def holds(sample: object, layout: str, *values: int) -> bool:
        size = type(sample).__basicsize__ - object.__basicsize__
        found = ctypes.string_at(id(sample) + object.__basicsize__, size)
        return size == struct.calcsize(layout) and struct.unpack(layout, found) == values

    base = memory.BaseMemory()
    base.ptr, base.size, base.device_id = 1, 2, 3
    pointer = memory.MemoryPointer(base, 0)
    return holds(base, "PNi4x", 1, 2, 3) and holds(pointer, "8xPiP", 1, 3, id(base))


@functools.cache
def _take_over_the_pool() -> None:
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise _errors.UnsupportedError("CuPy on Quarry needs Python's lock: set PYTHON_GIL=1")
    if not _has_the_fields_of_cupy_cpp():
        raise _errors.UnsupportedError(f"CuPy {cupy.__version__} has an unknown kind of memory")
    header_bytes = object.__basicsize__
    links = (py_object * len(_LINKS))(*_abi.keep_for_ever(_LINKS).values())
    link = ctypes.PYFUNCTYPE(py_object, c_void_p, c_size_t, py_object)
    memory_type, malloc = link(("quarry_python_link_cupy", _abi.library()))(
        links, header_bytes, _pool
    )
    memory_type.identity = "Memory"  # CuPy's word for plain device memory.
    MemoryPool.malloc = malloc
    # A program may hold the pool already, so it is changed in place. Python refuses to assign its
    # `__class__`, though the layouts are the same, so this writes the last word of its header.
    class_field = c_void_p.from_address(id(_pool) + header_bytes - ctypes.sizeof(c_void_p))
    class_field.value = id(_abi.keep_for_ever(MemoryPool))


_installing = threading.Lock()


def install() -> None:
    with _installing:
        _take_over_the_pool()
    cupy.cuda.set_allocator(_pool.malloc)


def is_installed() -> bool:
    return type(_pool) is MemoryPool and cupy.cuda.get_allocator() is _pool.malloc
