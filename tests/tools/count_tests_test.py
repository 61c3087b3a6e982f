"""The closing line of tools/test, on a small project that Meson and pytest really run."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "tools/scripts/count_tests.py"

PROJECT = f"""project('sample')
python = find_program('{sys.executable}')
test('plain', python, args: ['-c', 'pass'])
test('cases', python, args: ['-m', 'pytest', '--junitxml=cases.xml', files('sample_test.py')],
     suite: 'slow')
"""

# A file of tests, and the counts for it together with the one plain program, which passes.
SAMPLES = {
    "passes and skips": (
        "import pytest\ndef test_a(): pass\ndef test_b(): pass\ndef test_c(): pytest.skip()",
        (3, 0, 1),
    ),
    "fails twice": ("def test_a(): assert False\ndef test_b(): raise OSError", (1, 2, 0)),
    "has no case": ("", (1, 1, 0)),
    "cannot be imported": ("import absent", (1, 1, 0)),
    "is killed in a case": ("import os\ndef test_a(): os.kill(os.getpid(), 9)", (1, 1, 0)),
    "fails at exit": ("import atexit, os\ndef test_a(): atexit.register(os._exit, 3)", (2, 1, 0)),
}


@pytest.mark.parametrize(("source", "counts"), SAMPLES.values(), ids=SAMPLES.keys())
def test_each_case_is_counted_and_a_broken_program_is_a_failure(source, counts):
    Path("meson.build").write_text(PROJECT)
    Path("sample_test.py").write_text(source)
    subprocess.run(["meson", "setup", "build"], check=True, stdout=subprocess.DEVNULL)
    subprocess.run(["meson", "test", "-C", "build"], stdout=subprocess.DEVNULL)
    result = subprocess.run([sys.executable, SCRIPT, "build"], capture_output=True, text=True)
    assert result.stdout == "{} passed, {} failed, {} skipped\n".format(*counts)
    assert result.stderr.count("failed: cases") == counts[1]
    assert result.returncode == (1 if counts[1] else 0)
