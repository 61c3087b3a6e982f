"""Tensors that are sent to another process behave on Quarry as on PyTorch's own allocator."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from frameworks import needs

pytestmark = needs("torch")

SCRIPT = Path(__file__).with_name("sent_tensors.py")
LAUNCHERS = {"native": [], "quarry": ["-m", "quarry", "run"]}
EXPECTED = {
    "a_tensor_and_its_views": [1, 1],
    "many_in_turn": [],
    "dropping_one": "did not wait",
    "memory_after_a_drop": 0,
    "a_copy_to_another_gpu": 3000,
    "a_dropped_tensor_that_a_stream_still_reads": [1, 1],
}
# Natively it depends on a wait in cudaIpcCloseMemHandle, which CUDA does not promise.
ONLY_ON_QUARRY = {"a_dropped_tensor_that_a_stream_still_reads"}
CASES = [
    (backend, scenario)
    for backend in LAUNCHERS
    for scenario in EXPECTED
    if backend == "quarry" or scenario not in ONLY_ON_QUARRY
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sent")
    processes = {}
    for backend, launcher in LAUNCHERS.items():
        scenarios = [scenario for each, scenario in CASES if each == backend]
        command = [sys.executable, *launcher, SCRIPT, folder / backend, *scenarios]
        processes[backend] = subprocess.Popen(command)
    statuses = {backend: process.wait() for backend, process in processes.items()}
    return {
        backend: {"status": status, **json.loads((folder / backend).read_text())}
        for backend, status in statuses.items()
    }


@pytest.mark.parametrize(("backend", "scenario"), CASES)
def test_it_gives_the_expected_result(results, backend, scenario):
    assert results[backend]["backend"] == backend
    if results[backend][scenario] is None:
        pytest.skip("needs two GPUs")
    assert results[backend][scenario] == EXPECTED[scenario]


@pytest.mark.parametrize("backend", LAUNCHERS)
def test_both_processes_exit_normally(results, backend):
    assert results[backend]["status"] == 0
