"""Gives UCX and NCCL the settings that the pool needs, before they start.

The library sets the same variables as it is loaded, and process/other_libraries.cpp says why. In
Python that would be too late, since MPI often starts before the first use of a GPU. This file
imports nothing of Quarry's, so that `quarry run` can run it in every Python.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import warnings
from pathlib import Path


def set_missing() -> list[str]:
    """Sets those that the user has not, and returns their names."""
    wanted = {"UCX_CUDA_COPY_REG_WHOLE_ALLOC": "off", "NCCL_GRAPH_REGISTER": "0"}
    if "torch" in sys.modules or importlib.util.find_spec("torch") is not None:
        wanted["UCX_SHM_DEVICES"] = "memory"
    missing = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(missing)
    if any(name.startswith("UCX_") for name in missing) and _has_ucx_started():
        warnings.warn(
            "UCX has started without Quarry's settings, so MPI may hang on Quarry's memory: "
            "import quarry before MPI, or start the program with `quarry run`",
            stacklevel=1,
        )
    return list(missing)


def _has_ucx_started() -> bool:
    maps = Path("/proc/self/maps")
    return maps.exists() and b"/libuct_cuda" in maps.read_bytes()
