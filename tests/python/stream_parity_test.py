"""Programs of several streams give the same bits on Quarry as on their framework's allocator.

Kernels are held back meanwhile, so memory that is reused or unmapped too early always shows. Each
module and allocator has a process of its own, which runs only the scenarios that are selected.
"""

import json
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from frameworks import CALLBACKS, MIB, STRATEGIES, needs

RUNNER = Path(__file__).with_name("stream_runner.py")

# What each scenario returns. None stands for whatever it returns natively.
SCENARIOS = {
    "torch": {
        "fork_join": [1],
        "fork_join_of_64_mib": [1],
        "fork_join_of_512_kib": [1],
        "two_prefetchers": [1],
        "record_stream": [1],
        "record_stream_for_one_of_two_readers": [1],
        "request_that_needs_the_dropped_memory": [1],
        "unmap_under_pressure": [1],
        "unmap_under_a_mem_pool": [1],
        "unmap_by_empty_cache": [1],
        "green_context": [1],
        "green_context_with_record_stream": [1],
        # These come last, since cuBLAS's workspaces stay allocated, and would count against a cap.
        "fsdp2_with_a_prefetcher": None,
        "ddp_with_a_prefetcher": None,
    },
    "cupy": {
        "fork_join": [1],
        "fork_join_of_64_mib": [1],
        "fan_out": [[100 + value] for value in range(16)],
        "per_thread_default_streams": [1],
        "external_stream_destroyed_before_its_array": [1],
        "new_stream_for_each_batch": [100 + value for value in range(200)],
        "signal_from_a_stream_that_allocates": [1],
    },
    "torch_and_cupy": {
        "array_on_the_stream_of_a_dropped_tensor": [1],
        "tensor_on_the_stream_of_a_dropped_array": [1],
        "signal_from_a_stream_that_allocates_a_tensor": [1],
    },
    "numba_and_cupy": {
        "drop_while_a_stream_reads": [1],
        "drop_1_mib_while_a_stream_reads": [1],
    },
}
NOT_THROUGH_CALLBACKS = {"unmap_under_a_mem_pool"}


def cases():
    for module, scenarios in SCENARIOS.items():
        packages = module.split("_and_")
        marks = [needs(package) for package in packages]
        for scenario in scenarios:
            has_callbacks = "torch" in packages and scenario not in NOT_THROUGH_CALLBACKS
            for allocator in STRATEGIES + (CALLBACKS if has_callbacks else []):
                yield pytest.param(module, scenario, allocator, marks=marks)


def run_scenarios(module, allocator, scenarios, folder):
    """Each scenario's result. After one has ended its process, another process runs the rest."""
    results = {}
    while rest := scenarios[len(results) :]:
        output = folder / f"{module}-{allocator}-{rest[0]}.json"
        command = [sys.executable, "-BWignore", RUNNER, f"streams_{module}", allocator, output]
        process = subprocess.run([*command, *rest], capture_output=True, text=True)
        failure = {"error": f"on {allocator}, status {process.returncode}:\n{process.stderr}"}
        if not output.exists():
            return results | dict.fromkeys(rest, failure)
        lines = output.read_text().splitlines()
        results.update(zip(rest, [*map(json.loads, lines), failure], strict=False))
    return results


@pytest.fixture(scope="module")
def result_of(request, tmp_path_factory):
    """Starts all the processes at once. Returns a function that waits for one scenario's result."""
    selected = defaultdict(set)
    for item in request.session.items:
        if item.module is request.module and not any(
            mark.args[0] for mark in item.iter_markers("skipif")
        ):
            case = item.callspec.params
            for allocator in ("native", case["allocator"]):
                selected[case["module"], allocator].add(case["scenario"])

    folder = tmp_path_factory.mktemp("streams")
    with ThreadPoolExecutor(len(selected)) as threads:
        runs = {}
        for (module, allocator), names in selected.items():
            in_order = [name for name in SCENARIOS[module] if name in names]
            runs[module, allocator] = threads.submit(
                run_scenarios, module, allocator, in_order, folder
            )

        def wait_for(module, scenario, allocator):
            result = runs[module, allocator].result()[scenario]
            if "error" in result:
                pytest.fail(result["error"], pytrace=False)
            return result

        yield wait_for


@pytest.mark.parametrize(("module", "scenario", "allocator"), list(cases()))
def test_it_gives_the_native_result(result_of, module, scenario, allocator):
    native = result_of(module, scenario, "native")["value"]
    if (expected := SCENARIOS[module][scenario]) is not None:
        assert native == expected, "the scenario is wrong without Quarry"
    assert result_of(module, scenario, allocator)["value"] == native


@needs("cupy")
@pytest.mark.parametrize(
    ("module", "scenario", "allocator"),
    [("cupy", "new_stream_for_each_batch", strategy) for strategy in STRATEGIES],
)
def test_memory_stays_level_while_streams_come_and_go(result_of, module, scenario, allocator):
    # Were each stream to keep its memory, the batches would take 6,400 MiB.
    assert result_of(module, scenario, allocator)["peak_reserved_bytes"] <= 512 * MIB
