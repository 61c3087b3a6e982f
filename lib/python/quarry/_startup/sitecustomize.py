"""Puts a framework on Quarry as soon as it is imported.

Every Python under `quarry run` runs this file first. It gets here through the preloaded library or
through PYTHONPATH, so a job script may replace either variable.
"""

from __future__ import annotations

import atexit
import importlib.machinery
import importlib.util
import os
import sys
import warnings
from pathlib import Path
from types import ModuleType

_HERE = Path(__file__).resolve().parent
_FRAMEWORKS = {
    "torch": ("PyTorch", "use_in_torch"),
    "cupy": ("CuPy", "use_in_cupy"),
    "numba.cuda": ("Numba", "use_in_numba"),
}


class _AfterImport:
    """An import hook that finds nothing itself."""

    is_of_quarry_run = True

    def __init__(self) -> None:
        self.watched = set(_FRAMEWORKS)

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in self.watched:
            return None
        self.watched.discard(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.watched.add(name)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_switch(module: ModuleType) -> None:
            execute(module)
            _note("on" if _switch(name, module) else "off", _FRAMEWORKS[name][0])

        spec.loader.exec_module = execute_and_switch  # type: ignore[method-assign]
        return spec


def _switch(name: str, module: ModuleType) -> bool:
    """Returns whether the framework is now on Quarry."""
    # This Python may be too old for Quarry, or have another module of that name.
    try:
        getattr(importlib.import_module("quarry"), _FRAMEWORKS[name][1])()
    except Exception as error:
        if getattr(error, "ends_the_program", False):
            raise
        warnings.warn(f"{name} is not on Quarry: {error}", stacklevel=1)
        return False
    return name != "torch" or module.cuda.get_allocator_backend() == "quarry"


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


def _note(kind: str, value: object = "") -> None:
    """Adds a record to the file of `--summary`, if this machine has one. See _summary.py."""
    records = Path(os.environ.get("QUARRY_SUMMARY", ""))
    if records.is_file() and os.access(records, os.W_OK):
        script = getattr(sys, "argv", [""])[0].replace("/__main__.py", "")
        program = " ".join(Path(script).name.split())
        with records.open("ab") as file:
            file.write(os.fsencode(f"{os.getpid()}\t{program}\t{kind}\t{value}\n"))


def _note_exit() -> None:
    abi = sys.modules.get("quarry._abi")
    if abi is not None and abi.is_loaded():
        abi.library().quarry_python_note_peaks()
    _note("exit")


def _note_forks_and_exit() -> None:
    exit_at_once = os._exit

    # A forked worker ends this way, which runs no exit handler.
    def note_and_exit(status: int) -> None:
        try:
            _note_exit()
        finally:
            exit_at_once(status)

    note_and_exit.__module__, note_and_exit.__qualname__ = "os", "_exit"  # So it still pickles.
    os._exit = note_and_exit  # type: ignore[assignment]
    atexit.register(_note_exit)
    os.register_at_fork(after_in_child=lambda: _note("fork", os.getppid()))


def _load(spec: importlib.machinery.ModuleSpec | None) -> ModuleType | None:
    """Imports the module of `spec`, if there is one."""
    if spec is None or spec.loader is None:
        return None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _start() -> None:
    file = _HERE.parent / "_variables.py"
    if variables := _load(importlib.util.spec_from_file_location("_quarry_variables", file)):
        variables.set_missing()
    if "QUARRY_SUMMARY" in os.environ:
        _note_forks_and_exit()
    sys.meta_path[:0] = [_AfterImport(), _Launcher()]


# A second `import sitecustomize` comes here too, where the site has no such module.
if not any(hasattr(finder, "is_of_quarry_run") for finder in sys.meta_path):
    _start()

# From here on, the name means what it would without Quarry.
sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != _HERE]
if _load(importlib.machinery.PathFinder.find_spec("sitecustomize")) is None:
    raise ModuleNotFoundError("No module named 'sitecustomize'", name="sitecustomize")
