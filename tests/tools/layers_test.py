"""The check of the layers, on small trees that each have one #include."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "tools/scripts/layers.py"
PLACEMENT = "lib/pool/placement/fit.cpp"
HEADERS = [
    "include/quarry/allocator.hpp",
    "include/quarry/context.hpp",
    "include/quarry/detail/region.hpp",
    "lib/buffers/rows.hpp",
    "lib/requests/budget.hpp",
    "lib/pool/placement/bins.hpp",
    "lib/pool/pool.hpp",
    "lib/support/text.hpp",
]


def check(file, include):
    for name in (*HEADERS, file):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    Path(file).write_text(f"#pragma once\n#include {include}\n")
    result = subprocess.run([sys.executable, SCRIPT, file], stdout=subprocess.PIPE, text=True)
    return result.returncode, result.stdout


@pytest.mark.parametrize(
    ("file", "include"),
    [
        ("tools/command/main.cpp", "<quarry/context.hpp>"),
        ("lib/factories/fill.cu", '"buffers/rows.hpp"'),
        ("lib/requests/budget.cpp", "<quarry/allocator.hpp>"),
        ("lib/platform/driver.cpp", "<cuda.h>"),
        ("lib/support/text.cpp", "<cuchar>"),
        (PLACEMENT, '"pool/placement/bins.hpp"'),
        (PLACEMENT, '"support/text.hpp"'),
    ],
)
def test_an_include_along_the_layers_passes(file, include):
    assert check(file, include) == (0, "")


@pytest.mark.parametrize(
    ("file", "include", "rule"),
    [
        ("lib/requests/budget.cpp", '"pool/pool.hpp"', "nor a lower one"),
        ("lib/debug/checker.cpp", '"requests/budget.hpp"', "nor a lower one"),
        ("lib/requests/budget.cpp", '"../buffers/rows.hpp"', "nor a lower one"),
        ("lib/requests/budget.cpp", "<quarry/context.hpp>", "nor a lower one"),
        ("include/quarry/stream.hpp", "<quarry/allocator.hpp>", "nor a lower one"),
        ("include/quarry/buffer.hpp", '"support/text.hpp"', "a private one"),
        ("tools/command/main.cpp", "<quarry/detail/region.hpp>", "only the public headers"),
        ("tools/command/main.cpp", '"support/text.hpp"', "only the public headers"),
        ("lib/support/text.cpp", "<cuda_runtime_api.h>", "must not use CUDA"),
        (PLACEMENT, "<driver_types.h>", "must not use CUDA"),
        (PLACEMENT, '"requests/budget.hpp"', "only itself and support"),
        (PLACEMENT, '"pool/pool.hpp"', "only itself and support"),
    ],
)
def test_an_include_against_the_layers_fails_with_its_line_and_the_rule(file, include, rule):
    status, output = check(file, include)
    assert status == 1
    assert output.startswith(f"{file}:2: error: ")
    assert rule in output


@pytest.mark.parametrize("file", ["lib/new/thing.cpp", "include/quarry/new.hpp"])
def test_a_file_that_the_table_lacks_fails(file):
    status, output = check(file, "<vector>")
    assert status == 1
    assert "is in no layer" in output
