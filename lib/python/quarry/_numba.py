"""Numba, through its plugin for an external memory manager. Importing this imports Numba."""

import ctypes
import weakref
from typing import Any

from numba.cuda.cudadrv import driver

from quarry import _abi
from quarry._allocators import get_allocator
from quarry._errors import UnsupportedError


class MemoryManager(driver.GetIpcHandleMixin, driver.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    """Numba names no stream, so a block is ready on all of them and is reused after all of them."""

    interface_version = 1

    def initialize(self) -> None:
        # Numba batches its frees by this size.
        self.deallocations.memory_capacity = self.get_memory_info().total

    def memalloc(self, size: int) -> object:
        pointer = ctypes.c_void_p()
        device = int(self.context.device.id)
        _abi.check(_abi.library().quarry_python_allocate_for_every_stream(device, size, pointer))
        allocations, deallocations, key = self.allocations, self.deallocations, object()

        def free() -> None:
            allocations.pop(key, None)
            _abi.library().quarry_python_free_later(pointer)
            # Numba's own queue says when a free may wait for the device, as it does without Quarry.
            deallocations.add_item(_abi.library().quarry_python_finish_frees, device, size)

        # Slices hold only weak references, so the block is kept here until the last has gone.
        memory = driver.AutoFreePointer(weakref.proxy(self.context), pointer, size, finalizer=free)
        allocations[key] = memory
        return memory.own()

    def get_memory_info(self) -> Any:  # noqa: ANN401
        return driver.NumbaCUDAMemoryManager.get_memory_info(self)

    def get_ipc_handle(self, memory: object) -> object:
        if get_allocator(int(self.context.device.id)).startswith("direct"):
            return super().get_ipc_handle(memory)
        raise UnsupportedError("Numba's IPC handles need the allocator direct")


def install() -> None:
    if driver._memory_manager is MemoryManager:
        return
    if any(device.primary_context for device in driver.driver.devices.values()):
        raise UnsupportedError(
            "Numba has already started its own allocator: "
            "call quarry.use_in_numba() before the first use of a GPU"
        )
    driver.set_memory_manager(MemoryManager)
