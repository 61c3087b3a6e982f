"""Puts PyTorch on quarry/interop/pytorch.hpp, as a C++ program on libtorch would."""

import ctypes

import torch
from quarry import _abi, _paths


def install():
    pluggable = torch.cuda.memory.CUDAPluggableAllocator(
        str(_paths.find("library")), "quarry_torch_allocate", "quarry_torch_free"
    )
    for setter, function in [
        ("set_record_stream_fn", "quarry_torch_record_stream"),
        ("set_reset_fn", "quarry_torch_empty_cache"),
        ("set_memory_fraction_fn", "quarry_torch_set_memory_fraction"),
    ]:
        address = ctypes.cast(_abi.library()[function], ctypes.c_void_p).value
        getattr(pluggable.allocator(), setter)(address)
    torch.cuda.memory.change_current_allocator(pluggable)
