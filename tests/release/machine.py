"""What the tests in Python share."""

import ctypes
import unittest

CUDA_ERROR_NO_DEVICE = 100


def has_gpu():
    """Asks the driver and not Quarry, so that no fault of Quarry's can pass for a missing GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return driver.cuInit(0) != CUDA_ERROR_NO_DEVICE


needs_gpu = unittest.skipUnless(has_gpu(), "needs a GPU")
