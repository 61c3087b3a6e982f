"""Compiles torch_extension/ for the PyTorch at hand, once, and keeps the result in a cache."""

import fcntl
import hashlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from quarry import _paths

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


def compile_command(torch_dir: Path) -> list[str]:
    """All but the output. The macros say which methods this PyTorch's interface has."""
    methods = re.findall(r"virtual [^;{(]*?(\w+)\(", (torch_dir / INTERFACE).read_text())
    library = _paths.find("library")
    return [
        *shlex.split(os.environ.get("CXX", "c++")),
        *("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-shared", "-fvisibility=hidden"),
        *(f"-DHAS_{name}" for name in sorted(set(methods))),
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


def build(torch_dir: Path) -> Path:
    """The extension for the PyTorch in `torch_dir`. Raises `BuildError` if it cannot be made."""
    try:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "quarry")
        extension = cache / f"torch-{_fingerprint(torch_dir)}.so"
        if not extension.exists():
            cache.mkdir(parents=True, exist_ok=True)
            _compile(torch_dir, extension)
    except (OSError, RuntimeError) as error:
        raise BuildError(str(error)) from error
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
        result = subprocess.run([*command, "-o", unfinished], capture_output=True, check=False)
        if result.returncode != 0:
            output.write(os.fsencode(shlex.join(command)) + b"\n" + result.stdout + result.stderr)
            raise failure
        unfinished.replace(extension)
