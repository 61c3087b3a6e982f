import pytest


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    """Runs each test in a temporary folder of its own."""
    monkeypatch.chdir(tmp_path)
