"""Puts PyTorch and CuPy on Quarry's GPU memory allocators.

A `device` is a CUDA ordinal, "host" for the host device, or None for the current GPU.
"""

from quarry._allocators import Device, Stats, get_allocator, set_allocator, stats, trim
from quarry._cupy import use_in_cupy
from quarry._errors import (
    CudaError,
    DeviceLostError,
    Error,
    InvalidArgumentError,
    OutOfMemoryError,
    UnsupportedError,
)
from quarry._torch import use_in_torch

__all__ = [
    "CudaError",
    "Device",
    "DeviceLostError",
    "Error",
    "InvalidArgumentError",
    "OutOfMemoryError",
    "Stats",
    "UnsupportedError",
    "get_allocator",
    "set_allocator",
    "stats",
    "trim",
    "use_in_cupy",
    "use_in_torch",
]
