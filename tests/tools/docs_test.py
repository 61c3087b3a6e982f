"""tools/docs, on a tree with one small header."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.skipif(not shutil.which("doxygen"), reason="needs Doxygen")


def build_reference(header):
    for folder in ("docs", "tools/scripts"):
        shutil.copytree(SOURCE / folder, folder)
    shutil.copy(SOURCE / "tools/docs", "tools")
    Path("include/quarry").mkdir(parents=True)
    Path("include/quarry/sample.hpp").write_text(f"#pragma once\n{header}\n")
    environment = os.environ | {"QUARRY_BUILD": "build"}
    return subprocess.run("tools/docs", env=environment, capture_output=True, text=True)


def test_it_builds_pages_from_the_comments_and_leaves_detail_out():
    header = "namespace quarry {\n/// Says hello.\nvoid greet();\nnamespace detail { int hide; }}"
    result = build_reference(header)
    assert result.returncode == 0, result.stderr
    page = Path("build/reference/namespacequarry.html").read_text()
    assert "Says hello." in page
    assert "hide" not in page


@pytest.mark.parametrize(
    "header",
    [
        "#define forgotten 1",
        "void forgotten();",
        "namespace quarry { void forgotten(); }",
        "namespace quarry { struct forgotten {}; }",
        "namespace quarry { template <class T> concept forgotten = true; }",
        "/// A class.\nclass Known { public: void forgotten(); };",
        "/// An enumeration.\nenum class Known { forgotten };",
    ],
)
def test_an_undocumented_public_name_fails(header):
    result = build_reference(header)
    assert result.returncode != 0
    assert "forgotten" in result.stderr
    assert "is not documented" in result.stderr
