"""Each scenario gives the same on Quarry, under `quarry run`, as on PyTorch's own allocator."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from frameworks import needs

pytestmark = needs("torch")

SCRIPT = Path(__file__).with_name("torch_scenarios.py")
SCENARIOS = [
    "statistics",
    "memory_fraction",
    "accelerator",
    "cudnn_benchmark",
    "mem_pool",
    "graphs_in_one_pool",
    "profiler",
    "history",
    "sending_and_receiving",
    "copy_between_gpus",
    "tensor_that_outlives_its_external_stream",
    "caching_switched_with_tensors_alive",
    "empty_cache_beside_an_undeclared_stream",
    "reduce_overhead",
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenarios")
    launchers = {"native": [], "quarry": ["-m", "quarry", "run"]}
    processes = [
        subprocess.Popen([sys.executable, *launcher, SCRIPT, folder / name, *SCENARIOS])
        for name, launcher in launchers.items()
    ]
    assert [process.wait() for process in processes] == [0, 0]
    found = {name: json.loads((folder / name).read_text()) for name in launchers}
    assert [each["backend"] for each in found.values()] == list(launchers)
    return found


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_it_is_the_same_on_both(results, scenario):
    for name, each in results.items():
        assert "error" not in each[scenario], f"on {name}: {each[scenario]['error']}"
    if results["native"][scenario]["value"] is None:
        pytest.skip("needs two GPUs")
    assert results["quarry"][scenario] == results["native"][scenario]


@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_a_backend_in_pytorchs_settings_does_no_harm(backend, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"backend:{backend}")
    program = "import quarry, torch; x = torch.ones(128).cuda(); print(quarry.stats().live_bytes)"
    command = [sys.executable, "-m", "quarry", "run", sys.executable, "-c", program]
    assert subprocess.check_output(command, text=True) == "512\n"
