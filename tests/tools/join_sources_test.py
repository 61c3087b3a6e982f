"""The script that joins source files, with a real compiler."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "tools/scripts/join_sources.py"
CXX = os.environ.get("CXX", "g++")


def write_test(name, statement):
    """Every such file has the same names."""
    Path(name).write_text(
        f"#include <cstdio>\nnamespace {{\nint run() {{ {statement} }}\n"
        "const int result = run();\n}  // namespace\n"
    )
    return name


def compile_joined(sources, outputs):
    Path("main.cpp").write_text("int main() {}\n")
    command = [sys.executable, SCRIPT, "--sources", *sources, "--outputs", *outputs]
    subprocess.run(command, check=True)
    return subprocess.run([CXX, "main.cpp", *outputs], capture_output=True, text=True)


def test_each_file_is_compiled_once_although_all_use_the_same_names():
    sources = [write_test(f"{n}_test.cpp", f'return std::puts("{n}");') for n in range(5)]
    assert compile_joined(sources, ["a.cpp", "b.cpp"]).stderr == ""
    assert sorted(subprocess.check_output("./a.out", text=True).split()) == list("01234")


def test_an_error_names_the_original_file_and_line():
    sources = [write_test("good_test.cpp", "return 0;"), write_test("bad_test.cpp", "return x;")]
    assert "bad_test.cpp:3:" in compile_joined(sources, ["a.cpp"]).stderr
