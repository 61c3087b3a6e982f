"""PyTorch without the extension: its pluggable allocator, over quarry/interop/pytorch.hpp."""

from typing import Any

from quarry import _abi, _paths
from quarry._allocators import stats


def install() -> None:
    import torch

    pluggable = torch.cuda.memory.CUDAPluggableAllocator(
        str(_paths.find("library")), "quarry_torch_allocate", "quarry_torch_free"
    )
    callbacks = pluggable.allocator()
    callbacks.set_record_stream_fn(_abi.address_of("quarry_torch_record_stream"))
    callbacks.set_reset_fn(_abi.address_of("quarry_torch_empty_cache"))
    callbacks.set_memory_fraction_fn(_abi.address_of("quarry_torch_set_memory_fraction"))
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
