"""Where the rest of this Quarry is. The paths are relative, so the whole tree can be moved."""

import functools
import json
import sys
from pathlib import Path
from typing import Literal

PACKAGE = Path(__file__).resolve().parent


@functools.cache
def _of_this_build() -> dict[str, str]:
    return dict(json.loads((PACKAGE / "paths.json").read_text()))


def find(name: Literal["library", "preload", "command", "include", "cuda_include"]) -> Path:
    return (PACKAGE / _of_this_build()[name]).resolve()


def version() -> str:
    return _of_this_build()["version"]


def cuda_runtimes() -> list[Path]:
    """Those of NVIDIA's packages. The library itself finds one only in its own environment."""
    return [
        file for folder in sys.path for file in Path(folder).glob("nvidia/*/lib/libcudart.so.*")
    ]
