"""CuPy, through its C hook. That passes no stream, so each stream gets a hook of its own."""

import ctypes
import gc
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from quarry import _abi
from quarry._errors import OutOfMemoryError

_PER_THREAD_STREAM = 2


@dataclass(slots=True)
class _Hook:
    stream: object
    """Kept alive while it has arrays, and then until the next sweep."""
    handle: int
    malloc: Callable[[int], Any]


# By the ID of the stream. Arrays are still freed while the interpreter shuts down, so it gets a
# reference that is never dropped.
_hooks: dict[int, _Hook] = {}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_hooks))
_sweeping = threading.Lock()


def _drop_unused_hooks() -> None:
    held_by_hook_alone = _Hook(object(), 0, int)
    with _sweeping:
        for key, hook in _hooks.copy().items():
            is_unused = sys.getrefcount(hook.stream) == sys.getrefcount(held_by_hook_alone.stream)
            if is_unused and _abi.library().quarry_python_close_stream(hook.handle):
                del _hooks[key]


def _handle_of(stream: Any) -> int:  # noqa: ANN401
    # With this variable CuPy runs the work of its null stream on the per-thread one.
    if stream.ptr == 0 and int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0")):
        return _PER_THREAD_STREAM
    return int(stream.ptr)


def use_in_cupy() -> None:
    """Makes CuPy take the memory of new arrays from Quarry, on every device."""
    import cupy

    cuda = cupy.cuda
    get_current_stream = cuda.get_current_stream
    hooks = _hooks
    hooks_after_sweep = 0

    class CupyOutOfMemoryError(OutOfMemoryError, cuda.memory.OutOfMemoryError):  # type: ignore[misc,name-defined]
        """Caught as either library's exception. It keeps Quarry's message in place of CuPy's."""

        def __init__(self, message: str) -> None:
            MemoryError.__init__(self, message)

        def __reduce__(self) -> tuple[Any, ...]:
            return OutOfMemoryError, self.args

    def add_hook(stream: Any) -> _Hook:  # noqa: ANN401
        nonlocal hooks_after_sweep
        if len(hooks) > 2 * hooks_after_sweep:
            _drop_unused_hooks()
            hooks_after_sweep = len(hooks)
        owns_it = (
            type(stream) is cuda.Stream and getattr(stream, "_foreign_stream_ref", None) is None
        )
        handle = ctypes.c_void_p()
        device = cuda.runtime.getDevice()
        _abi.check(
            _abi.library().quarry_python_open_stream(device, _handle_of(stream), owns_it, handle)
        )
        functions = map(_abi.address_of, ("quarry_python_cupy_malloc", "quarry_python_cupy_free"))
        malloc = cuda.CFunctionAllocator(handle.value, *functions, None).malloc
        hooks[id(stream)] = hook = _Hook(stream, handle.value or 0, malloc)
        return hook

    def allocate_after_failure(hook: _Hook, size: int) -> object:
        gc.collect()
        memory = hook.malloc(size)
        if memory.ptr:
            return memory
        error = _abi.error_of(_abi.library().quarry_python_cupy_status())
        raise CupyOutOfMemoryError(str(error)) if isinstance(error, OutOfMemoryError) else error

    def allocate(size: int) -> object:
        stream = get_current_stream()
        try:
            hook = hooks[id(stream)]
        except KeyError:
            hook = add_hook(stream)
        memory = hook.malloc(size)
        return memory if memory.ptr or not size else allocate_after_failure(hook, size)

    cuda.set_allocator(allocate)
