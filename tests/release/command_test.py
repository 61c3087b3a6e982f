"""What the manual shows of the `quarry` command, on the traces that the releases wrote."""

import json
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
from machine import needs_gpu

QUARRY = os.environ["QUARRY_COMMAND"]
PLUGIN = os.environ["QUARRY_PLUGIN"]
TRACES = Path(__file__).with_name("traces")


@dataclass(frozen=True)
class Log:
    """One device's rows of a trace. Each has three streams, and a request that failed."""

    file: str
    device: str | None
    events: int
    peak_bytes: int

    @property
    def arguments(self):
        return [TRACES / self.file, *(["--logged-device", self.device] if self.device else [])]


LOGS = [
    Log("format-1.csv", None, 73, 4_335_938),
    Log("format-2.csv", "host", 25, 544_684),
    Log("format-2.csv", "1", 25, 1_089_368),
    Log("format-2.csv", "0", 25, 1_634_052),
    Log("format-2.csv", "0 in 14214", 25, 2_723_420),
]
LABELS = ["model", "model/attention", 'a "quoted", name', "=1+1", "2024-01-02", "größe"]

each_log = pytest.mark.parametrize("log", LOGS, ids=lambda log: f"{log.file}-{log.device}")


def quarry(*arguments, succeeds=True):
    result = subprocess.run([QUARRY, *arguments], capture_output=True, text=True)
    assert (result.returncode == 0) == succeeds, result.stderr
    return result.stdout


def check_replay(log, *arguments, allocators):
    report = json.loads(quarry("replay", *log.arguments, "--json", "--verify", *arguments))
    assert {"trace", "device"} <= set(report)
    assert (report["streams"], report["failures"]) == (3, [])
    assert ["failed" in warning for warning in report["warnings"]] == [True]
    assert {row["allocator"] for row in report["results"]} == allocators
    for row in report["results"]:
        assert (row["events"], row["peak_live_bytes"]) == (log.events, log.peak_bytes)
        assert row["peak_reserved_bytes"] >= log.peak_bytes
        assert min(row["cold_ms"], row["warm_ns_per_event"]) > 0
        assert row["verified"] is True


@pytest.mark.parametrize("trace", sorted(TRACES.glob("*.csv")), ids=lambda trace: trace.name)
def test_the_logs_above_cover_every_row_of_each_trace(trace):
    rows = [line for line in trace.read_text(encoding="utf-8").splitlines()[1:] if line]
    assert len(rows) == sum(log.events + 1 for log in LOGS if log.file == trace.name)


@each_log
def test_replay_plays_the_whole_log(log):
    check_replay(log, "--device", "host", allocators={"direct", "pool"})


@needs_gpu
@pytest.mark.parametrize("log", [LOGS[0], LOGS[-1]], ids=lambda log: log.file)
def test_replay_plays_the_whole_log_on_gpu_0_by_default(log):
    check_replay(log, allocators={"direct", "caching", "async", "pool"})


def test_replay_takes_the_gpu_with_the_highest_peak_by_default():
    report = json.loads(quarry("replay", TRACES / "format-2.csv", "-d", "host", "--json"))
    assert report["results"][0]["peak_live_bytes"] == LOGS[-1].peak_bytes


def test_replay_takes_specs_and_a_users_strategy():
    chosen = ["-a", "users-own", "--allocator", "pool:limit=8GiB", "--load", PLUGIN]
    check_replay(LOGS[0], "-d", "host", *chosen, allocators={"users-own", "pool:limit=8GiB"})


def test_replay_prints_a_table():
    table = quarry("replay", *LOGS[0].arguments, "-d", "host")
    for words in ("pool", "peak reserved", "over live", "first pass", "warm, per event"):
        assert words in table


def test_replay_goes_on_after_an_allocator_fails():
    arguments = ["-d", "host", "-a", "direct:limit=1MiB", "-a", "pool", "--json"]
    report = json.loads(quarry("replay", *LOGS[0].arguments, *arguments, succeeds=False))
    [failure], [result] = report["failures"], report["results"]
    assert (failure["allocator"], result["allocator"]) == ("direct:limit=1MiB", "pool")
    assert failure["error"]


@each_log
def test_report_draws_the_whole_log(log, tmp_path):
    options = ["--device", "host", "--allocator", "users-own", "--load", PLUGIN, "--verify"]
    quarry("report", *log.arguments, *options, "-o", tmp_path / "run.html")
    page = (tmp_path / "run.html").read_text(encoding="utf-8")
    # The page's layout is free to change, so only the numbers and the labels are looked for.
    for figure in (log.events, log.peak_bytes):
        assert re.search(rf"(?<![\w.]){figure}(?![\w.])", page)
    for label in LABELS if log.device else []:
        assert json.dumps(label, ensure_ascii=False) in page


def test_info_lists_devices_strategies_and_options():
    output = quarry("info", "--load", PLUGIN)
    for word in ("host", "pool", "async", "limit", "initial", "users-own"):
        assert word in output


def test_run_starts_a_script_or_any_command_with_the_allocator(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import sys, quarry\nprint(*sys.argv[1:], quarry.get_allocator('host'))\n")
    assert quarry("run", script, "--epochs", "3") == "--epochs 3 pool\n"
    spec = "pool:limit=80%"
    assert quarry("run", "-a", spec, "printenv", "QUARRY_ALLOCATOR") == f"{spec}\n"
