"""PyTorch, through the extension in torch_extension/."""

import ctypes
import functools
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quarry import _abi, _allocators, _torch_callbacks, _torch_extension
from quarry._errors import UnsupportedError

_HANDLE_PREFIX = b"quarry:"
_installing = threading.Lock()
_Reduced = tuple[Callable[..., object], tuple[Any, ...]]


def use_in_torch() -> None:
    """Makes PyTorch take its GPU memory from Quarry, on every device, until exit.

    Call it before PyTorch first uses a GPU. It initialises none, and a second call is ignored. The
    first call with each PyTorch compiles a small extension, which takes some seconds.
    """
    import torch  # noqa: F401 - Under `quarry run`, this import calls the function too.

    with _installing:
        _install()


@functools.cache
def _install() -> None:
    import torch

    if torch.version.cuda is None:
        raise UnsupportedError("this PyTorch was built without CUDA")
    if torch.cuda.is_initialized():
        raise UnsupportedError(
            "PyTorch has already started its own allocator: "
            "call quarry.use_in_torch() before the first use of a GPU"
        )

    _abi.library()
    try:
        if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
            raise _torch_extension.BuildError("PYTORCH_CUDA_ALLOC_CONF chooses another backend")
        extension = ctypes.CDLL(str(_torch_extension.build(Path(torch.__file__).parent)))
    except (_torch_extension.BuildError, OSError) as error:
        warnings.warn(
            f"Quarry's extension for PyTorch {torch.__version__} cannot be had ({error}). Tensors "
            "still come from Quarry, but these will not work: cudnn.benchmark, resetting peaks, "
            "memory_summary, torch.accelerator's statistics, reduce-overhead, MemPool, shared "
            "graph pools, memory profiling and snapshots, and sending tensors to other processes.",
            stacklevel=3,
        )
        _torch_callbacks.install()
        return
    extension.quarry_install_in_torch()
    _allocators.after_peak_reset.append(_reset_peaks)
    _explain_to_receivers()


def _reset_peaks(device: _allocators.Device) -> None:
    import torch

    if device != "host" and torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats(device)


def _explain_to_receivers() -> None:
    """Has a tensor that is sent to another process check first that it is on Quarry too."""
    from multiprocessing.reduction import ForkingPickler

    import torch

    for kind in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, _reduce_tensor)


def _reduce_tensor(tensor: object) -> _Reduced:
    from torch.multiprocessing.reductions import reduce_tensor

    rebuild, arguments = reduce_tensor(tensor)
    if any(isinstance(each, bytes) and each.startswith(_HANDLE_PREFIX) for each in arguments):
        return _rebuild_tensor, (rebuild, arguments)
    return rebuild, arguments


def _rebuild_tensor(rebuild: Callable[..., object], arguments: tuple[Any, ...]) -> object:
    import torch

    if torch.cuda.get_allocator_backend() != "quarry":
        raise UnsupportedError(
            "this tensor comes from a process on Quarry, and only another one can receive it: "
            "call quarry.use_in_torch() here too, or start the program with `quarry run`"
        )
    return rebuild(*arguments)
