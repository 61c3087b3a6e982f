"""Compiles torch_extension/ for the PyTorch at hand, once, and keeps the result in a cache."""

import atexit
import contextlib
import ctypes
import fcntl
import functools
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from quarry import _abi, _paths

SOURCES = Path(__file__).resolve().parent / "torch_extension"
INTERFACE = "include/c10/cuda/CUDACachingAllocator.h"
RETRY_SECONDS = 3600


class BuildError(Exception):
    """The extension cannot be had. The message says why."""


def _cuda_includes(torch_dir: Path) -> list[Path]:
    """A toolkit's headers, or else those in the packages that PyTorch depends on."""
    packages = torch_dir.parent
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")] + ["/usr/local/cuda"]
    folders = [_paths.find("cuda_include"), *(Path(home, "include") for home in homes if home)]
    folders += sorted(packages.glob("nvidia/cu*/include"))
    folders += [packages / "triton/backends/nvidia/include"]
    found = []
    for header in ("cuda_runtime_api.h", "crt/host_defines.h", "nv/target"):
        places = [place for folder in folders for place in (folder, folder / "cccl")]
        found += [place for place in places if (place / header).exists()][:1]
    return list(dict.fromkeys(found))


def macros(torch_dir: Path) -> list[str]:
    """Defines each HAS_<word> of the sources for which this PyTorch's interface has the word."""
    header = re.sub(r"//.*", "", (torch_dir / INTERFACE).read_text())
    interface = header.partition("class CUDAAllocator")[2].partition("\n};")[0]
    sources = "".join(file.read_text() for file in SOURCES.glob("*pp"))
    words = set(re.findall(r"HAS_(\w+)", sources)) & set(re.findall(r"\w+", interface))
    return [f"-DHAS_{word}" for word in sorted(words)]


def compile_command(torch_dir: Path) -> list[str]:
    """All but the output."""
    library = _paths.find("library")
    return [
        *shlex.split(os.environ.get("CXX", "c++")),
        *("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-shared", "-fvisibility=hidden"),
        *macros(torch_dir),
        f"-I{_paths.find('include')}",
        f"-isystem{torch_dir / 'include'}",
        # Not -isystem: a toolkit may lie in /usr/include, which must keep its place in the search.
        *(f"-I{folder}" for folder in _cuda_includes(torch_dir)),
        str(SOURCES / "allocator.cpp"),
        *(str(library), f"-L{torch_dir / 'lib'}", "-lc10", "-lc10_cuda"),
    ]


def _fingerprint(torch_dir: Path) -> str:
    """Differs for any other build of PyTorch or of Quarry."""
    digest = hashlib.sha256()
    for file in (torch_dir / "version.py", torch_dir / INTERFACE, *sorted(SOURCES.glob("*pp"))):
        digest.update(file.read_bytes())
    for file in (torch_dir / "lib/libc10_cuda.so", _paths.find("library")):
        status = file.stat()
        digest.update(f"{file} {status.st_size} {status.st_mtime_ns}".encode())
    return digest.hexdigest()[:32]


def _cache_folders() -> Iterator[Path]:
    """The user's cache, and then stand-ins for one that cannot be written."""
    with contextlib.suppress(RuntimeError):  # There is no home.
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "quarry")
    # Code is loaded from it, so no other user may have made it, or be able to write to it.
    own = Path(tempfile.gettempdir(), f"quarry-{os.getuid()}")
    with contextlib.suppress(OSError):
        own.mkdir(mode=0o700, exist_ok=True)
        status = own.lstat()
        if status.st_uid == os.getuid() and status.st_mode & 0o077 == 0:
            yield own
    temporary = tempfile.mkdtemp(prefix="quarry-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    yield Path(temporary)


def build(torch_dir: Path) -> Path:
    """The extension for the PyTorch in `torch_dir`. Raises `BuildError` if it cannot be made."""
    try:
        name = f"torch-{_fingerprint(torch_dir)}.so"
        for folder in _cache_folders():
            try:
                if not (folder / name).exists():
                    folder.mkdir(parents=True, exist_ok=True)
                    _compile(torch_dir, folder / name)
                return folder / name
            except OSError as error:
                failure = error
        raise failure
    except OSError as error:
        raise BuildError(str(error)) from error


@functools.cache
def load() -> ctypes.CDLL:
    """The extension for the PyTorch that is imported. Raises `BuildError` if it cannot be had."""
    import torch

    _abi.library()
    try:
        extension = ctypes.CDLL(str(build(Path(torch.__file__).parent)))
    except OSError as error:
        raise BuildError(str(error)) from error
    extension.quarry_begin_backward.restype = ctypes.c_void_p
    extension.quarry_end_backward.argtypes = [ctypes.c_void_p]
    return extension


def _compile(torch_dir: Path, extension: Path) -> None:
    command = compile_command(torch_dir)
    attempt = hashlib.sha256(os.fsencode(shlex.join(command))).hexdigest()[:8]
    log = extension.with_suffix(f".{attempt}.log")
    failure = BuildError(f"it does not compile here; see {log}, and delete that to try again")
    # The workers of a job start together, and one of them compiles for all.
    with log.open("ab") as output, tempfile.TemporaryDirectory(dir=extension.parent) as folder:
        fcntl.flock(output, fcntl.LOCK_EX)
        if extension.exists():
            return
        # Nor does each of them wait for the same failure.
        if log.stat().st_size != 0 and time.time() < log.stat().st_mtime + RETRY_SECONDS:
            raise failure
        if sys.stderr is not None and sys.stderr.isatty():
            print("quarry: compiling for this PyTorch, which is done once", file=sys.stderr)
        output.truncate(0)
        unfinished = Path(folder, extension.name)
        try:
            result = subprocess.run([*command, "-o", unfinished], capture_output=True, check=False)
        except OSError as error:
            raise BuildError(f"the compiler cannot be run: {error}") from error
        if result.returncode != 0:
            output.write(os.fsencode(shlex.join(command)) + b"\n" + result.stdout + result.stderr)
            raise failure
        unfinished.replace(extension)
