"""Where the rest of this Quarry is. The paths are relative, so the whole tree can be moved."""

import functools
import json
from pathlib import Path
from typing import Literal

PACKAGE = Path(__file__).resolve().parent


@functools.cache
def find(name: Literal["library", "command", "include", "cuda_include"]) -> Path:
    relative: str = json.loads((PACKAGE / "paths.json").read_text())[name]
    return (PACKAGE / relative).resolve()
