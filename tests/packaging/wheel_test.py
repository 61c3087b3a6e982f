"""What pip installs, in a fresh environment. It builds a wheel, unless QUARRY_WHEEL names one."""

import os
import sys
from pathlib import Path

import pytest
from steps import ARCH, SOURCE, VERSION, run

os.environ.pop("PYTHONPATH", None)


@pytest.fixture(scope="module")
def programs(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    wanted = os.environ.get("QUARRY_WHEEL", f"git+{repository.as_uri()}")
    settings = [f"gpu_arch={ARCH}", "optimization=0", "join_sources=library"]
    options = [f"-Csetup-args=-D{setting}" for setting in settings]
    run(folder / "bin/pip", "install", "--no-cache-dir", *options, wanted)
    return folder / "bin"


def test_it_is_called_quarry_cuda(programs):
    assert f"Version: {VERSION}\n" in run(programs / "pip", "show", "quarry-cuda")


def test_the_module_loads_its_own_library(programs):
    script = "import quarry; quarry.stats('host'); print(open('/proc/self/maps').read())"
    lines = run(programs / "python", "-c", script).splitlines()
    [library] = {Path(line.split()[-1]) for line in lines if "libquarry" in line}
    assert library.is_relative_to(programs.parent)


def test_it_has_what_the_extension_for_pytorch_is_compiled_from(programs):
    [package] = programs.parent.glob("lib/*/site-packages/quarry")
    for folder, original in {
        "include/quarry": "include/quarry",
        "torch_extension": "lib/python/quarry/torch_extension",
    }.items():
        names = {file.name for file in (package / folder).rglob("*pp")}
        assert names == {file.name for file in (SOURCE / original).rglob("*pp")}


def test_the_command_draws_a_report(programs):
    trace = SOURCE / "tests/release/traces/format-1.csv"
    run(programs / "quarry", "report", trace, "--device=host", "-o", "report.html")
    assert "Who holds the memory" in Path("report.html").read_text()


def test_the_command_names_the_cause_of_an_error_in_the_library(programs):
    trace = SOURCE / "tests/release/traces/format-1.csv"
    with pytest.raises(AssertionError, match='unknown allocator strategy "puddle"'):
        run(programs / "quarry", "replay", trace, "--device=host", "--allocator=puddle")


def test_the_command_runs_a_script_with_the_allocator_that_was_asked_for(programs):
    Path("script.py").write_text("import os\nprint(os.environ['QUARRY_ALLOCATOR'])\n")
    assert run(programs / "quarry", "run", "-a", "pool:check", "script.py") == "pool:check\n"
