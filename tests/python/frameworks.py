"""What the tests of PyTorch and CuPy share."""

import importlib.util
import re
import subprocess
import sys
import unittest
from pathlib import Path

import quarry

MIB = 1 << 20
MANUAL = Path(__file__).resolve().parents[2] / "docs/python.md"


def optional_import(name):
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def has_gpu():
    try:
        quarry.get_allocator(0)
    except quarry.Error:
        return False
    return True


def needs(name):
    """Skips a test unless there is a GPU and the package `name`."""
    return unittest.skipUnless(importlib.util.find_spec(name) and has_gpu(), f"needs {name}, a GPU")


def examples(name):
    """The manual's examples from the one that imports `name` on, up to the next heading."""
    sections = MANUAL.read_text().split("\n## ")
    [section] = [section for section in sections if f"import {name}\n" in section]
    return "\n".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL))


def run(program):
    """Runs a program in a new process, and returns its exit status and its standard error."""
    command = [sys.executable, "-W", "ignore", "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return result.returncode, result.stderr
