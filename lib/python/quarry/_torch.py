"""PyTorch, through its pluggable allocator and the callbacks of quarry/interop/pytorch.hpp."""

import ctypes
import functools
from typing import Any

from quarry import _abi
from quarry._allocators import stats
from quarry._errors import UnsupportedError


@functools.cache
def use_in_torch() -> None:
    """Makes PyTorch take its GPU memory from Quarry, on every device, until exit.

    Call it before PyTorch first uses a GPU. It initialises none, and a second call is ignored.
    """
    import torch

    if torch.version.cuda is None:
        raise UnsupportedError("this PyTorch was built without CUDA")
    if torch.cuda.is_initialized():
        raise UnsupportedError(
            "PyTorch has already started its own allocator: "
            "call quarry.use_in_torch() before the first use of a GPU"
        )

    def address(name: str) -> int | None:
        return ctypes.cast(_abi.library()[name], ctypes.c_void_p).value

    pluggable = torch.cuda.memory.CUDAPluggableAllocator(
        str(_abi.library_path()), "quarry_torch_allocate", "quarry_torch_free"
    )
    callbacks = pluggable.allocator()
    callbacks.set_record_stream_fn(address("quarry_torch_record_stream"))
    callbacks.set_reset_fn(address("quarry_torch_empty_cache"))
    callbacks.set_memory_fraction_fn(address("quarry_torch_set_memory_fraction"))
    torch.cuda.memory.change_current_allocator(pluggable)

    # There is no callback for statistics, but memory_allocated and the like all call this one.
    torch.cuda.memory.memory_stats_as_nested_dict = _memory_stats
    torch.cuda.memory_stats_as_nested_dict = _memory_stats


def _memory_stats(device: object = None) -> dict[str, Any]:
    import torch

    if not torch.cuda.is_initialized():
        return {}
    now = stats(torch.cuda._get_device_index(device, optional=True))
    live = {"current": now.live_bytes, "peak": now.peak_live_bytes}
    counters = {
        "allocated_bytes": live,
        "active_bytes": live,
        "requested_bytes": live,
        "reserved_bytes": {"current": now.reserved_bytes, "peak": now.peak_reserved_bytes},
        "allocation": {
            "current": now.allocations - now.deallocations,
            "allocated": now.allocations,
            "freed": now.deallocations,
        },
    }
    return {name: {"all": values} for name, values in counters.items()}
