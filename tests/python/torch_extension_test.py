"""Building the extension, which needs no GPU. QUARRY_TORCH_DIRS lists the PyTorches to try."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import quarry
from quarry import _torch, _torch_callbacks, _torch_extension

TORCHES = [Path(each) for each in os.environ.get("QUARRY_TORCH_DIRS", "").split(":") if each]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def fake_torch(tmp_path):
    folder = tmp_path / "torch"
    for name in ("version.py", _torch_extension.INTERFACE, "lib/libc10_cuda.so"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("")
    return folder


@pytest.mark.parametrize("torch_dir", TORCHES, ids=lambda folder: folder.parent.name)
def test_it_builds_without_warnings_and_needs_nothing_that_pytorch_lacks(torch_dir, monkeypatch):
    monkeypatch.setenv("CXX", "c++ -Wall -Werror")
    extension = _torch_extension.build(torch_dir)

    def symbols(kind, *files):
        command = ["nm", "--dynamic", kind, "--format=just-symbols", *files]
        return set(subprocess.check_output(command, text=True).split())

    needed = {name for name in symbols("--undefined-only", extension) if "3c10" in name}
    assert needed
    assert needed <= symbols("--defined-only", *torch_dir.glob("lib/libc10*.so"))


def test_it_is_compiled_once_for_each_pytorch(fake_torch, tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"
    compiler.write_text(
        f'#!/bin/sh\necho >> {tmp_path}/calls\nfor last; do :; done\ntouch "$last"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    first = _torch_extension.build(fake_torch)
    assert _torch_extension.build(fake_torch) == first
    (fake_torch / "version.py").write_text("__version__ = 'another'")
    assert _torch_extension.build(fake_torch) != first
    assert (tmp_path / "calls").read_text() == "\n\n"


def test_a_failed_compilation_is_not_repeated_until_its_log_is_deleted(
    fake_torch, tmp_path, monkeypatch
):
    monkeypatch.setenv("CXX", f"sh -c 'echo >> {tmp_path}/calls; false'")
    for calls, deletes in [(1, False), (1, True), (2, False)]:
        with pytest.raises(_torch_extension.BuildError, match="does not compile"):
            _torch_extension.build(fake_torch)
        assert (tmp_path / "calls").read_text() == "\n" * calls
        if deletes:
            next(tmp_path.glob("quarry/*.log")).unlink()


@pytest.mark.parametrize(
    ("compiler", "cause"), [("false", "does not compile"), ("absent", "absent")]
)
def test_without_it_the_callbacks_serve_with_one_warning(fake_torch, monkeypatch, compiler, cause):
    torch = mock.Mock(__file__=str(fake_torch / "__init__.py"), __version__="9")
    torch.cuda.is_initialized.return_value = False
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(_torch_callbacks, "install", install := mock.Mock())
    _torch._install.cache_clear()
    with pytest.warns(match=f"{cause}.*will not work: cudnn.benchmark") as warnings:
        quarry.use_in_torch()
        quarry.use_in_torch()
    assert (len(warnings), install.call_count) == (1, 1)
