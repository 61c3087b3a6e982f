"""PyTorch, through the extension in torch_extension/."""

import functools
import os
import threading
from collections.abc import Callable

from quarry import _allocators, _fallback, _labels, _torch_extension, _torch_sharing, _variables
from quarry._errors import UnsupportedError

_installing = threading.Lock()


def use_in_torch() -> None:
    """Makes PyTorch take its GPU memory from Quarry, on every device, until exit.

    Call it before PyTorch first uses a GPU. It initialises none, and a second call is ignored. The
    first call with each PyTorch compiles a small extension, which takes some seconds. Where that
    cannot be had, it warns and leaves PyTorch on its own allocator. That is an error instead if a
    spec asks for a limit, a trace or a check.
    """
    import torch  # noqa: F401 - Under `quarry run`, this import calls the function too.

    with _installing:
        _install()


def is_installed() -> bool:
    import torch

    return torch.version.cuda is not None and torch.cuda.get_allocator_backend() == "quarry"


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
    backend = torch.cuda.get_allocator_backend()
    if backend == "cudaMallocAsync" and _variables.IS_PRELOADED:
        return None  # The hooks serve its calls.
    if backend != "native":
        return _stay_off_quarry(f"the program has chosen its backend {backend}")
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        return _stay_off_quarry("PYTORCH_NO_CUDA_MEMORY_CACHING is set")
    if _variables.came_too_late:
        return _stay_off_quarry(_fallback.LATE_FOR_MPI)
    try:
        extension = _torch_extension.load()
    except _torch_extension.BuildError as error:
        return _stay_off_quarry(f"Quarry's extension cannot be had ({error})")

    extension.quarry_install_in_torch()
    _allocators.after_peak_reset.append(_reset_peaks)
    _labels.once_in_use(_label_backward_passes)
    _torch_sharing.prepare_receivers()
    return None


def _stay_off_quarry(cause: str) -> None:
    import torch

    _fallback.stay_off_quarry(f"PyTorch {torch.__version__}", cause, stacklevel=4)


def _reset_peaks(device: _allocators.Device) -> None:
    import torch

    if device != "host" and torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats(device)


def _label_backward_passes() -> None:
    """Has `backward` and `grad` hand the caller's label to autograd's threads."""
    import torch

    extension = _torch_extension.load()
    run: Callable[..., object] = torch.autograd._engine_run_backward

    def run_with_label(*arguments: object, **options: object) -> object:
        begun = extension.quarry_begin_backward()
        try:
            return run(*arguments, **options)
        finally:
            extension.quarry_end_backward(begun)

    # torch.compile cannot trace calls through ctypes, but may still compile what the pass calls.
    torch.autograd._engine_run_backward = torch._disable_dynamo(run_with_label, recursive=False)
