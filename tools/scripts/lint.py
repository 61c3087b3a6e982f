"""Runs each linter on the files that it applies to. Start it through tools/lint."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from join_sources import join

ROOT = Path(__file__).resolve().parents[2]
SOURCES = {".c", ".cpp", ".cu"}
HEADERS = {".h", ".hpp", ".cuh"}
# These include another project's headers, so only a build that found that project has their flags.
OPTIONAL = ROOT / "tools/benchmark/optional"

FILES_PER_JOINED_FILE = 24
# The checks whose findings depend on where one file ends and the next begins.
CHECKS_OF_ONE_FILE = [
    "clang-diagnostic-*",
    "misc-unused-alias-decls",
    "misc-unused-using-decls",
    "modernize-concat-nested-namespaces",
    "readability-duplicate-include",
]

Command = list[str | Path]


@dataclass
class Shortcut:
    """A quick command in place of several. If it fails, they run and have the last word."""

    command: Command
    in_full: list[Command]


def output_of(*command: str) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout


def project_files() -> list[Path]:
    names = output_of("git", "ls-files", "--cached", "--others", "--exclude-standard").splitlines()
    return [ROOT / name for name in names if (ROOT / name).is_file()]


def preprocessor_flags(command: str, directory: Path) -> Iterator[str]:
    """The include paths and macros of a compile command. Clang cannot read the rest of nvcc's."""
    words = iter(shlex.split(command))
    for word in words:
        if word.startswith("-D") and word != "-DNDEBUG":
            yield word
        for flag in ("-I", "-isystem"):
            if word.startswith(flag):
                path = word.removeprefix(flag).removeprefix("=") or next(words)
                yield f"{flag}{(directory / path).resolve()}"


def flags_by_file(build: Path) -> dict[Path, list[str]]:
    database = build / "compile_commands.json"
    if not database.exists():
        sys.exit(f"error: {build} is not a build folder; run tools/test or meson setup first")
    return {
        (build / entry["file"]).resolve(): list(preprocessor_flags(entry["command"], build))
        for entry in json.loads(database.read_text())
    }


def precompiled_test_flags(build: Path) -> list[str]:
    """clang-tidy cannot write a precompiled header, but a cached module saves as much time."""
    header = ROOT / "tests/pch/testing.hpp"
    module_map = build / "lint.modulemap"
    text = f'module testing [system] {{ header "{header}" export * }}\n'
    if not module_map.exists() or module_map.read_text() != text:
        module_map.write_text(text)
    flags = ["-fmodules", "-fno-implicit-module-maps", f"-fmodule-map-file={module_map}"]
    return [*flags, f"-fmodules-cache-path={build}/lint-modules", "-include", str(header)]


def tidy_flags(files: list[Path], build: Path) -> Iterator[tuple[Path, list[str]]]:
    known = flags_by_file(build)
    cuda = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parents[1]
    gcc = Path(output_of("g++", "-print-libgcc-file-name").strip()).parent
    common = ["-Wall", "-Wextra", "-Wno-missing-field-initializers"]
    common += [
        f"--gcc-install-dir={gcc}",
        f"-isystem{cuda}/include",
        f"-isystem{cuda}/include/cccl",
    ]
    as_cuda = ["-xcuda", "-std=c++20", "--cuda-host-only", "-nocudalib", f"--cuda-path={cuda}"]
    as_cuda += ["-Wno-unknown-cuda-version"]
    languages = {".c": ["-xc"], ".cu": as_cuda, ".cuh": as_cuda}
    unbuilt = [f"-I{ROOT / folder}" for folder in ("include", "lib", "tests", "tools")]
    unbuilt += [f'-DQUARRY_SOURCE_DIR="{ROOT}"']  # As in tests/meson.build, for joined tests.

    for file in files:
        if file not in known and file.is_relative_to(OPTIONAL):
            print(f"clang-tidy skips {file.relative_to(ROOT)}: the build lacks its dependency")
            continue
        flags = known.get(file, unbuilt) + common
        flags += languages.get(file.suffix, ["-xc++", "-std=c++20"])
        if file.name.endswith("_test.cpp"):
            flags += precompiled_test_flags(build)
        if file.suffix in HEADERS:
            flags += ["-Wno-pragma-once-outside-header", "-Wno-unused"]
        yield file, flags


def tidy(file: Path, flags: Sequence[str], checks: Iterable[str] = ()) -> Command:
    return ["clang-tidy", "--quiet", f"--checks={','.join(checks)}", file, "--", *flags]


def can_be_joined(file: Path) -> bool:
    """The names in the tools and in the tests' helpers may clash."""
    in_library = file.suffix == ".cpp" and file.is_relative_to(ROOT / "lib")
    return (in_library or file.name.endswith("_test.cpp")) and "\n#define" not in file.read_text()


def tidy_together(files: list[Path], flags: Sequence[str]) -> Iterator[Command | Shortcut]:
    """Much of a file's time goes into checking its headers, so several share that."""
    first = files[0].relative_to(ROOT)
    # Where a file lies decides which .clang-tidy applies.
    folder = ROOT / ("tests/.cache" if first.is_relative_to("tests") else ".cache")
    folder.mkdir(exist_ok=True)
    joined = folder / "-".join(first.parts)
    join(files, [joined])
    homes = [f"-iquote{home}" for home in sorted({file.parent for file in files})]
    others = [f"-{check}" for check in CHECKS_OF_ONE_FILE]
    yield Shortcut(tidy(joined, [*flags, *homes], others), [tidy(file, flags) for file in files])
    for file in files:
        yield tidy(file, flags, ["-*", *CHECKS_OF_ONE_FILE])


def tidy_commands(files: list[Path], build: Path) -> Iterator[Command | Shortcut]:
    joinable: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for file, flags in tidy_flags(files, build):
        if can_be_joined(file):
            joinable[tuple(flags)].append(file)
        else:
            yield tidy(file, flags)
    for shared_flags, alike in joinable.items():
        for start in range(0, len(alike), FILES_PER_JOINED_FILE):
            group = alike[start : start + FILES_PER_JOINED_FILE]
            if len(group) == 1:
                yield tidy(group[0], shared_flags)
            else:
                yield from tidy_together(group, shared_flags)


def is_shell_script(file: Path) -> bool:
    return file.suffix == ".sh" or file.read_bytes().startswith(b"#!/usr/bin/env bash")


def commands(named: list[Path], build: Path) -> Iterator[Command | Shortcut]:
    files = named or project_files()
    if cpp := [file for file in files if file.suffix in SOURCES | HEADERS]:
        yield ["clang-format", "--dry-run", "--Werror", *cpp]
        if layered := [file for file in cpp if not file.is_relative_to(ROOT / "tests")]:
            yield [sys.executable, ROOT / "tools/scripts/layers.py", *layered]
        # Unless it is named, a header is checked through the sources that include it.
        yield from tidy_commands([file for file in cpp if named or file.suffix in SOURCES], build)
    if python := [file for file in files if file.suffix == ".py"]:
        yield ["ruff", "check", *python]
        yield ["ruff", "format", "--diff", *python]
    if typed := [file for file in python if not file.is_relative_to(ROOT / "tests")]:
        yield ["mypy", "--strict", *typed]
    if scripts := [file for file in files if is_shell_script(file)]:
        yield ["shellcheck", "--severity=warning", "-x", "--source-path=tools", *scripts]


def passes(command: Command | Shortcut) -> bool:
    if isinstance(command, Shortcut):
        if subprocess.run(command.command, cwd=ROOT, capture_output=True).returncode == 0:
            return True
        return [passes(each) for each in command.in_full].count(False) == 0
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout + result.stderr, end="", flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/lint")
    parser.add_argument("--build", type=Path, required=True, help="a configured build folder")
    parser.add_argument("files", type=Path, nargs="*")
    arguments = parser.parse_args()
    for file in arguments.files:
        if not file.is_file():
            parser.error(f"{file} is not a file")

    named = [file.resolve() for file in arguments.files]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, commands(named, arguments.build.resolve())))
    print(f"lint: {results.count(False)} of {len(results)} checks found something")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
