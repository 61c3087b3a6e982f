"""`quarry run`, on stand-ins for the frameworks."""

import os
import subprocess
import sys

import pytest
from quarry import _paths

WORKER = """
import multiprocessing, os, sys

def report():
    import cupy
    spec = os.environ.get("QUARRY_ALLOCATOR")
    print(cupy.cuda.set_allocator.called, spec, sys.argv[1:], flush=True)

if __name__ == "__main__":
    report()
    worker = multiprocessing.get_context("spawn").Process(target=report)
    worker.start()
    worker.join()
    sys.exit(3)
"""
FAKE_TORCH = """
from unittest import mock
from quarry import _torch_callbacks
__version__, version, cuda = "9", mock.Mock(), mock.Mock()
cuda.is_initialized.return_value = False
_torch_callbacks.install = lambda: print("switched")
"""
FAKE_CUPY = """
from unittest import mock
cuda = mock.Mock()
cuda.memory.OutOfMemoryError = MemoryError
"""


@pytest.fixture(autouse=True)
def among_stand_ins(tmp_path, monkeypatch):
    (tmp_path / "cupy.py").write_text(FAKE_CUPY)
    (tmp_path / "script.py").write_text(WORKER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("QUARRY_ALLOCATOR", raising=False)
    monkeypatch.chdir(tmp_path)


def quarry_run(*arguments):
    command = [sys.executable, "-m", "quarry", "run", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_script_and_its_workers_are_on_quarry_with_their_own_arguments_and_status():
    result = quarry_run("-a", "pool:limit=80%", "script.py", "-a", "--help")
    assert result.stdout == "True pool:limit=80% ['-a', '--help']\n" * 2, result.stderr
    assert result.returncode == 3


def test_any_command_can_start_them():
    assert (
        quarry_run("--", "sh", "-c", f"{sys.executable} script.py").stdout == "True None []\n" * 2
    )


def test_it_imports_no_framework_and_keeps_the_users_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.marked = True")
    program = "import sys; print(sys.marked, 'cupy' in sys.modules, 'quarry' in sys.modules)"
    assert quarry_run(sys.executable, "-c", program).stdout == "True False False\n"


def test_a_pytorch_without_cuda_still_runs(tmp_path):
    (tmp_path / "torch.py").write_text("class version: cuda = None")
    result = quarry_run(sys.executable, "-c", "import torch")
    assert result.returncode == 0
    assert "torch is not on Quarry: this PyTorch was built without CUDA" in result.stderr


def test_a_script_that_switches_by_itself_is_switched_once(tmp_path):
    (tmp_path / "torch.py").write_text(FAKE_TORCH)
    result = quarry_run(sys.executable, "-c", "import quarry; quarry.use_in_torch()")
    assert result.stdout == "switched\n", result.stderr


def test_another_module_called_quarry_does_not_break_the_import(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/quarry.py").write_text("")
    (tmp_path / "own/main.py").write_text("import cupy")
    result = quarry_run("own/main.py")
    assert (result.returncode, "cupy is not on Quarry" in result.stderr) == (0, True)


def test_a_python_without_quarry_gets_it_and_nothing_beside_it(tmp_path):
    (tmp_path / "quarry").mkdir()  # A checkout, say.
    program = "import os, sys, quarry; print(os.path.dirname(quarry._paths.PACKAGE) in sys.path)"
    only_the_launcher = "PYTHONPATH=${PYTHONPATH%%:*}"
    result = quarry_run("sh", "-c", f"{only_the_launcher} {sys.executable} -c '{program}'")
    assert result.stdout == "False\n", result.stderr


def test_the_compiled_command_finds_its_package_and_not_one_in_the_current_folder(
    tmp_path, monkeypatch
):
    monkeypatch.delenv("PYTHONPATH")
    (tmp_path / "quarry.py").write_text("print('wrong')")
    command = [_paths.find("command"), "run", "-a", "async", "printenv", "QUARRY_ALLOCATOR"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "async\n", result.stderr


def test_a_missing_command_is_named():
    assert "cannot run absent: No such file" in quarry_run("absent").stderr
    assert "name a script or a program" in quarry_run().stderr
