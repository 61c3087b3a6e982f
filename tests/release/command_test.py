"""The `quarry` command and the benchmark, on a trace that the release wrote."""

import json
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from machine import needs_gpu

QUARRY = os.environ["QUARRY_COMMAND"]
PLUGIN = os.environ["QUARRY_PLUGIN"]
TRACE = os.environ["QUARRY_TRACE"]
# The trace also has a request that failed. Its peak comes with its last allocation.
EVENTS, PEAK_BYTES, STREAMS = 73, 4_335_938, 3


class Programs(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def run_program(self, *command, succeeds=True):
        result = subprocess.run(command, capture_output=True, text=True)
        self.assertEqual(result.returncode == 0, succeeds, result.stderr)
        return result.stdout

    def check_replay(self, *arguments, allocators):
        report = json.loads(
            self.run_program(QUARRY, "replay", TRACE, "--json", "--verify", *arguments)
        )
        self.assertLessEqual({"trace", "device", "warnings"}, set(report))
        self.assertEqual((report["streams"], report["failures"]), (STREAMS, []))
        self.assertLessEqual(allocators, {row["allocator"] for row in report["results"]})
        for row in report["results"]:
            self.assertEqual((row["events"], row["peak_live_bytes"]), (EVENTS, PEAK_BYTES))
            self.assertGreaterEqual(row["peak_reserved_bytes"], PEAK_BYTES)
            self.assertGreater(min(row["cold_ms"], row["warm_ns_per_event"]), 0)
            self.assertIs(row["verified"], True)

    def test_it_has_a_version_and_help(self):
        self.assertRegex(self.run_program(QUARRY, "--version"), r"\d+\.\d+\.\d+")
        for flag in ("-h", "--help"):
            self.assertIn("replay", self.run_program(QUARRY, flag))

    def test_info_lists_devices_strategies_and_options(self):
        output = self.run_program(QUARRY, "info", "--load", PLUGIN)
        for word in ("host", "pool", "async", "limit", "initial", "users-own"):
            self.assertIn(word, output)

    def test_replay_plays_the_whole_trace(self):
        self.check_replay("--device", "host", allocators={"direct", "pool"})
        chosen = ["-a", "users-own", "--allocator", "pool:check", "--load", PLUGIN]
        self.check_replay("-d", "host", *chosen, allocators={"users-own", "pool:check"})
        self.assertIn("pool", self.run_program(QUARRY, "replay", TRACE, "-d", "host"))

    @needs_gpu
    def test_replay_plays_the_whole_trace_on_a_gpu(self):
        self.check_replay(allocators={"direct", "caching", "async", "pool"})
        self.check_replay("-d", "0", "-a", "pool", allocators={"pool"})

    def test_replay_goes_on_after_an_allocator_fails(self):
        arguments = ["-d", "host", "-a", "direct:limit=1KiB", "-a", "pool", "--json"]
        report = json.loads(self.run_program(QUARRY, "replay", TRACE, *arguments, succeeds=False))
        (failure,), (result,) = report["failures"], report["results"]
        self.assertEqual((failure["allocator"], result["allocator"]), ("direct:limit=1KiB", "pool"))
        self.assertTrue(failure["error"])

    def test_report_draws_the_whole_trace(self):
        for *flags, output in (
            ["-d", "host", "-a", "pool", "-o"],
            [
                "--device",
                "host",
                "--allocator",
                "users-own",
                "--load",
                PLUGIN,
                "--verify",
                "--output",
            ],
        ):
            page = self.folder / f"page{output}.html"
            self.run_program(QUARRY, "report", TRACE, *flags, output, page)
            # How the page stores its figures is free to change, so only the numbers are looked for.
            for figure in (EVENTS, PEAK_BYTES):
                self.assertRegex(page.read_text(encoding="utf-8"), rf"(?<![\w.]){figure}(?![\w.])")

    @unittest.skipUnless("QUARRY_BENCH" in os.environ, "needs -Dbenchmarks=enabled")
    def test_the_benchmark_takes_its_flags(self):
        bench, output = os.environ["QUARRY_BENCH"], self.folder / "results.json"
        shutil.copy(TRACE, self.folder)
        for flags in (
            ["-d", "host", "-s", "replay", "-a", "pool", "direct"],
            [
                "--device",
                "host",
                "--sections",
                "replay,limits",
                "--allocators",
                "pool",
                "--thorough",
            ],
        ):
            self.assertIn(
                "pool", self.run_program(bench, "--traces", self.folder, "--json", output, *flags)
            )
            self.assertEqual(json.loads(output.read_text())["failures"], [])
            output.unlink()
        usage = self.run_program(bench, "--help")
        for section in ("calls", "kernels", "factories", "generators", "transfers", "generality"):
            self.assertIn(section, usage)
