"""quarry.h, through ctypes."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

from quarry._errors import BY_STATUS

CURRENT_GPU = -1
HOST = -2

# quarry_stats, whose fields are all uint64_t.
Counters = c_uint64 * 16

_PARAMETERS: dict[str, list[type]] = {
    "quarry_allocate": [c_int, c_size_t, c_void_p, POINTER(c_void_p)],
    "quarry_free": [c_void_p, c_void_p],
    "quarry_set_allocator": [c_int, c_char_p],
    "quarry_get_allocator": [c_int, POINTER(c_char_p)],
    "quarry_get_stats": [c_int, POINTER(Counters)],
    "quarry_trim": [c_int],
}


def library_path() -> Path:
    package = Path(__file__).resolve().parent
    return (package / (package / "library-path").read_text().strip()).resolve()


@functools.cache
def library() -> ctypes.CDLL:
    """Loaded on first use, so that a framework imported by then has chosen the CUDA runtime."""
    loaded = ctypes.CDLL(str(library_path()))
    loaded.quarry_last_error.restype = c_char_p
    for name, parameters in _PARAMETERS.items():
        getattr(loaded, name).argtypes = parameters
    return loaded


def check(status: int) -> None:
    if status != 0:
        raise BY_STATUS[status](library().quarry_last_error().decode(errors="replace"))


def allocate(device: int, size: int, stream: int) -> int:
    pointer = c_void_p()
    check(library().quarry_allocate(device, size, stream, pointer))
    return pointer.value or 0


def free(pointer: int, stream: int) -> None:
    check(library().quarry_free(pointer, stream))
