"""Only a missing GPU may skip the tests of PyTorch and CuPy."""

from unittest import mock

import pytest
from frameworks import has_gpu

ABSENT = "cannot open shared object file: No such file or directory"


@pytest.fixture
def load_driver():
    with mock.patch("ctypes.CDLL") as load:
        yield load


def test_there_is_a_gpu_if_the_driver_starts(load_driver):
    load_driver.return_value.cuInit.return_value = 0
    assert has_gpu()


def test_there_is_none_without_a_device_or_without_a_driver(load_driver):
    load_driver.return_value.cuInit.return_value = 100
    assert not has_gpu()
    load_driver.side_effect = OSError(f"libcuda.so.1: {ABSENT}")
    assert not has_gpu()


def test_a_broken_driver_is_an_error(load_driver):
    load_driver.return_value.cuInit.return_value = 803
    with pytest.raises(RuntimeError, match="803"):
        has_gpu()
    load_driver.side_effect = OSError(f"libneeded-by-the-driver.so: {ABSENT}")
    with pytest.raises(OSError, match="libneeded"):
        has_gpu()
