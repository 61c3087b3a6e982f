"""What the tests in Python share."""

import ctypes
import importlib.util

import pytest

CUDA_ERROR_NO_DEVICE = 100


def has_gpu():
    """Asks the driver and not Quarry, so that no fault of Quarry's can pass for a missing GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return driver.cuInit(0) != CUDA_ERROR_NO_DEVICE


needs_gpu = pytest.mark.skipif(not has_gpu(), reason="needs a GPU")


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")
