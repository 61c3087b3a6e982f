"""Each scenario gives the same on Quarry, under `quarry run`, as on PyTorch's own allocator."""

import json
import os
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
    "out_of_memory",
    "fraction_over_several_streams",
    "fraction_beside_cupy",
    "fraction_lowered_under_the_cache",
    "caching",
    "a_free_waits_for_nothing",
    "empty_cache_leaves_live_tensors",
    "record_stream_delays_reuse_until_that_stream_has_finished",
    "pinned_memory",
    "raw_blocks",
    "segment_history",
    "history_options",
    "mem_pool_of_one_thread",
    "mem_pool_that_lends",
    "mem_pool_on_an_allocator_of_the_program",
    "too_late_for_an_allocator_of_the_program",
    "accelerator",
    "cudnn_benchmark",
    "mem_pool",
    "graphs_in_one_pool",
    "graphs_in_pools_of_their_own",
    "capture_on_two_streams",
    "graphed_training",
    "profiler",
    "history",
    "sending_and_receiving",
    "copy_between_gpus",
    "tensor_that_outlives_its_external_stream",
    "caching_switched_with_tensors_alive",
    "empty_cache_beside_an_undeclared_stream",
    "cublas_workspace",
    "history_of_compiled_code",
    "reduce_overhead",
]
# Each of these settings takes a process of its own.
RUNS = [
    ({}, SCENARIOS),
    (
        {"TORCH_CUDA_SANITIZER": "1"},
        ["sanitizer_sees_no_race_in_a_reused_block", "sanitizer_sees_a_race"],
    ),
    (
        {"PYTORCH_ALLOC_CONF": "backend:native,per_process_memory_fraction:0.01"},
        ["fraction_from_the_environment"],
    ),
    ({"PYTORCH_ALLOC_CONF": "expandable_segments:True"}, ["expandable_segments"]),
    (
        {
            "PYTORCH_ALLOC_CONF": "garbage_collection_threshold:0.5,max_split_size_mb:64,"
            "roundup_power2_divisions:4,graph_capture_record_stream_reuse:True"
        },
        ["tuned_splitting_and_rounding", "garbage_collection", "capture_on_two_streams_with_reuse"],
    ),
    ({}, ["at_start_a_fork", "at_start_an_allocator_of_the_program"]),
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenarios")
    launchers = {"native": [], "quarry": ["-m", "quarry", "run"]}
    processes = {}
    for number, (variables, scenarios) in enumerate(RUNS):
        for name, launcher in launchers.items():
            output = folder / f"{name}-{number}"
            command = [sys.executable, *launcher, SCRIPT, output, *scenarios]
            processes[name, output] = subprocess.Popen(command, env=os.environ | variables)
    assert {process.wait() for process in processes.values()} == {0}
    found = {name: {} for name in launchers}
    for name, output in processes:
        found[name] |= json.loads(output.read_text())
        assert found[name]["backend"] == name
    return found


@pytest.mark.parametrize("scenario", [name for _, scenarios in RUNS for name in scenarios])
def test_it_is_the_same_on_both(results, scenario):
    for name, each in results.items():
        assert "error" not in each[scenario], f"on {name}: {each[scenario]['error']}"
    if results["native"][scenario]["value"] is None:
        pytest.skip("needs a second GPU, or CuPy")
    assert results["quarry"][scenario] == results["native"][scenario]


@pytest.mark.parametrize(
    ("variable", "value", "backend", "warnings"),
    [
        ("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync", "cudaMallocAsync", 0),
        ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", "native", 1),
    ],
)
def test_another_choice_in_pytorchs_settings_stays_with_a_warning_unless_it_is_served(
    monkeypatch, variable, value, backend, warnings
):
    monkeypatch.setenv(variable, value)
    program = "import torch; x = torch.ones(128).cuda(); print(torch.cuda.get_allocator_backend())"
    command = [sys.executable, "-m", "quarry", "run", sys.executable, "-c", program]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == f"{backend}\n", result.stderr
    assert result.stderr.count("stays on its own allocator") == warnings
