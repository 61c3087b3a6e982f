"""Puts a framework on Quarry as soon as it is imported.

`quarry run` puts this folder on PYTHONPATH, so every Python process under it runs this file first.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys
import warnings
from pathlib import Path
from types import ModuleType

_HERE = Path(__file__).resolve().parent


class _AfterImport:
    """An import hook that finds nothing itself."""

    def __init__(self) -> None:
        self.functions = {
            "torch": "use_in_torch",
            "cupy": "use_in_cupy",
            "numba.cuda": "use_in_numba",
        }

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        function = self.functions.pop(name, None)
        if function is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.functions[name] = function
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_switch(module: ModuleType) -> None:
            execute(module)
            # This Python may be too old for Quarry, or have another module of that name.
            try:
                getattr(importlib.import_module("quarry"), function)()
            except Exception as error:
                warnings.warn(f"{name} is not on Quarry: {error}", stacklevel=1)

        spec.loader.exec_module = execute_and_switch  # type: ignore[method-assign]
        return spec


class _Launcher:
    """Finds the launcher's Quarry for a Python that has none, without the packages beside it."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name != "quarry":
            return None
        own = importlib.machinery.PathFinder.find_spec(name)
        # A plain folder of that name, such as a checkout, has no origin.
        if own is not None and own.origin is not None:
            return own
        return importlib.machinery.PathFinder.find_spec(name, [str(_HERE.parents[1])])


def _run_hidden_sitecustomize() -> None:
    others = [folder for folder in sys.path if Path(folder).resolve() != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _AfterImport())
sys.meta_path.insert(1, _Launcher())
_run_hidden_sitecustomize()
