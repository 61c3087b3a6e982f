import os
import shutil
from pathlib import Path

import pytest
from steps import BUILD, SOURCE, commit_all, run


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The sources as they stand, committed or not."""
    ignore = shutil.ignore_patterns(".*", "build", "build-*")
    folder = shutil.copytree(SOURCE, tmp_path_factory.mktemp("sources") / "quarry", ignore=ignore)
    commit_all(folder)
    return folder


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """The build under test, installed. It lies elsewhere than it was configured for."""
    folder = tmp_path_factory.mktemp("installed")
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", folder)
    return folder / Path(os.environ["QUARRY_PREFIX"]).relative_to("/")


@pytest.fixture(scope="session")
def static_prefix(prefix, tmp_path_factory):
    """What -Ddefault_library=static installs."""
    folder = tmp_path_factory.mktemp("static") / "prefix"
    return shutil.copytree(prefix, folder, ignore=shutil.ignore_patterns("*.so*"))


@pytest.fixture(autouse=True)
def in_consumer_project(tmp_path, monkeypatch):
    """Runs each test in a copy of its own of consumer/, with room for other folders beside it."""
    monkeypatch.chdir(shutil.copytree(SOURCE / "tests/packaging/consumer", tmp_path / "consumer"))
