"""The exceptions, one for each status of quarry.h."""


class Error(Exception):
    """The base of every exception that Quarry raises."""


class InvalidArgumentError(Error, ValueError):
    """The caller passed something that cannot work. Nothing was changed."""


class OutOfMemoryError(Error, MemoryError):
    """There was no memory left, even after every cache was emptied. The allocator still works."""


class UnsupportedError(Error):
    """The request is sound, but this device, driver or strategy cannot serve it."""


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
