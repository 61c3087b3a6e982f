"""CuPy, through an allocator written in Python.

CuPy's C hook is cheaper, but it passes no stream, and a free without a stream is safe only if it
waits for the whole device.
"""

import gc
import weakref
from typing import Any

from quarry import _abi
from quarry._errors import OutOfMemoryError


class _Owner:
    """What CuPy holds for as long as it uses a block."""

    __slots__ = ("__weakref__",)


def use_in_cupy() -> None:
    """Makes CuPy take the memory of new arrays from Quarry, on every device."""
    import cupy

    cuda = cupy.cuda

    class CupyOutOfMemoryError(OutOfMemoryError, cuda.memory.OutOfMemoryError):  # type: ignore[misc,name-defined]
        """Caught as either library's exception. It keeps Quarry's message in place of CuPy's."""

        def __init__(self, message: str) -> None:
            MemoryError.__init__(self, message)

        def __reduce__(self) -> tuple[Any, ...]:
            return OutOfMemoryError, self.args

    def allocate(size: int) -> object:
        device = cuda.runtime.getDevice()
        stream = cuda.get_current_stream()
        try:
            pointer = _allocate_or_collect(device, size, stream.ptr)
        except OutOfMemoryError as error:
            raise CupyOutOfMemoryError(str(error)) from None
        owner = _Owner()
        # Unlike the owner, a finalizer is never part of a garbage cycle, so the stream it holds
        # cannot be destroyed first. Exit handlers may still use arrays, so it does not run at exit.
        weakref.finalize(owner, _free, pointer, stream).atexit = False
        return cuda.MemoryPointer(cuda.UnownedMemory(pointer, size, owner, device), 0)

    cuda.set_allocator(allocate)


def _allocate_or_collect(device: int, size: int, stream: int) -> int:
    try:
        return _abi.allocate(device, size, stream)
    except OutOfMemoryError:
        gc.collect()
        return _abi.allocate(device, size, stream)


def _free(pointer: int, stream: Any) -> None:  # noqa: ANN401
    _abi.free(pointer, stream.ptr)
