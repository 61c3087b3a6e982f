"""The exceptions, one for each status of quarry.h."""

import importlib


class Error(Exception):
    """The base of every exception that Quarry raises."""


class InvalidArgumentError(Error, ValueError):
    """The caller passed something that cannot work. Nothing was changed."""


class OutOfMemoryError(Error, MemoryError):
    """There was no memory left, even after every cache was emptied. The allocator still works."""


class UnsupportedError(Error):
    """The request is sound, but this device, driver or strategy cannot serve it."""


class UnmetOptionError(UnsupportedError):
    """A limit, trace or check would not cover a framework."""

    ends_the_program = True  # `quarry run` only warns of any other failure to switch a framework.


class DeviceLostError(Error):
    """The device was reset, or this process was forked from one that had used it."""


class CudaError(Error):
    """A CUDA call failed."""


BY_STATUS: dict[int, type[Error]] = {
    1: Error,
    2: InvalidArgumentError,
    3: OutOfMemoryError,
    4: UnsupportedError,
    5: DeviceLostError,
    6: CudaError,
}


def rebuild(framework: str, module: str, arguments: tuple[object, ...]) -> object:
    """Unpickles the `OutOfMemoryError` of the module that serves a framework."""
    # Under `quarry run` the framework imports that module, which must not be half imported then.
    importlib.import_module(framework)
    return importlib.import_module(module).OutOfMemoryError(*arguments)
