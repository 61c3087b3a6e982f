"""The command, the demo and the benchmark, run as a user runs them."""

import csv
import json
import os
import pty
import subprocess
import sys
import unittest
from xml.etree import ElementTree

from programs import NO_GPU, QUARRY, SMALL_LOG, SOURCE, TRACES, ProgramTest


class Command(ProgramTest):
    def test_info_lists_devices_strategies_and_options(self):
        output = self.run_program(QUARRY, "info", env=NO_GPU).stdout
        for word in ("host", "No GPU", "direct", "caching", "async", "pool", "limit"):
            self.assertIn(word, output)

    def test_replay_agrees_with_an_independent_reading_of_each_real_trace(self):
        for trace in (TRACES / "cupy-analytics.csv", TRACES / "vision-four-streams.csv"):
            rows = list(csv.DictReader(trace.read_text().splitlines()))
            live = peak = 0
            for row in rows:
                live += int(row["Size"]) * (1 if row["Action"] == "allocate" else -1)
                peak = max(peak, live)

            (result,) = json.loads(self.replay(trace, "-a", "pool", "--json").stdout)["results"]
            self.assertEqual(result["allocator"], "pool")
            self.assertEqual((result["events"], result["peak_live_bytes"]), (len(rows), peak))
            self.assertGreaterEqual(result["peak_reserved_bytes"], peak)
            self.assertGreater(min(result["cold_ms"], result["warm_ns_per_event"]), 0)

    def test_replay_compares_the_strategies_of_the_device_by_default(self):
        result = self.replay(self.write_log(), "--verify")
        self.assertRegex(result.stdout, r"\ndirect .* verified\npool .* verified\n")
        self.assertEqual(result.stderr, "")

    def test_replay_reads_a_pipe(self):
        self.assertIn("3 events on 2 streams", self.replay("/dev/stdin", input=SMALL_LOG).stdout)

    def test_verify_fails_a_users_faulty_strategy_and_reports_the_rest(self):
        arguments = ["--load", os.environ["QUARRY_PLUGIN"], "-a", "overlapping", "-a", "pool"]
        self.replay(self.write_log(), *arguments)
        result = self.replay(self.write_log(), *arguments, "--verify", "--json", succeeds=False)
        self.assertIn("overlapping: verification failed", result.stderr)
        report = json.loads(result.stdout)
        self.assertEqual([row["allocator"] for row in report["results"]], ["pool"])
        self.assertEqual([row["allocator"] for row in report["failures"]], ["overlapping"])

    def test_a_log_that_is_cut_off_replays_with_a_warning(self):
        result = self.replay(self.write_log(SMALL_LOG + "1,00:00:00.4,allo"))
        self.assertRegex(result.stderr, "warning: .*log.csv: line 5: the log is cut off")

    def test_every_failure_names_its_cause(self):
        log = self.write_log()
        huge = self.write_log(name="huge.csv")
        os.truncate(huge, 5 << 30)
        for arguments, cause in (
            ([self.folder / "absent.csv"], "absent.csv: No such file"),
            ([self.folder], "is a folder"),
            ([huge], "limit of 4 GiB"),
            ([self.write_log(SMALL_LOG + "1,0,free,0x2000,x,0\n", "bad.csv")], "bad.csv: line 5"),
            ([log, "-a", "puddle"], "puddle"),
            ([log, "-a", "direct:limit=1KiB"], "limit"),
            ([log, "--load", "absent.so"], "absent.so"),
        ):
            with self.subTest(cause):
                self.assertIn(cause, self.replay(*arguments, succeeds=False).stderr)

    def test_replay_records_a_log_that_replays_alike_but_never_over_its_input(self):
        log, copy = self.write_log(), self.folder / "copy.csv"
        self.assertIn("overwrite", self.replay(log, f"-apool:trace={log}", succeeds=False).stderr)
        self.assertEqual(log.read_text(), SMALL_LOG)
        self.replay(log, f"-apool:trace={copy}")
        self.assertIn("on 2 streams, 4.88 KiB live at the peak", self.replay(copy).stdout)

    def test_replay_never_falls_back_to_the_host_unasked(self):
        result = self.run_program(QUARRY, "replay", self.write_log(), succeeds=False, env=NO_GPU)
        self.assertIn("--device host", result.stderr)

    def test_json_stays_valid_whatever_the_file_is_called(self):
        log = self.write_log(name=os.fsdecode(b'"quoted" \xff.csv'))
        self.assertIn('"quoted"', json.loads(self.replay(log, "--json").stdout)["trace"])

    def test_progress_shows_on_a_terminal_and_is_erased(self):
        ours, theirs = pty.openpty()
        self.addCleanup(os.close, ours)
        self.addCleanup(os.close, theirs)
        command = [QUARRY, "replay", self.write_log(), "--device", "host", "-a", "pool"]
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, check=True)
        os.write(theirs, b"END")
        shown = b""
        while not shown.endswith(b"END"):
            shown += os.read(ours, 4096)
        self.assertIn(b"pool: first pass", shown)
        self.assertTrue(shown.endswith(b"\r\033[KEND"))


class Demo(ProgramTest):
    def test_without_a_gpu_it_says_so_and_runs_on_the_host(self):
        trace = TRACES / "vision-four-streams.csv"
        output = self.run_program(os.environ["QUARRY_TOUR"], trace, env=NO_GPU).stdout
        self.assertIn("Using the host device", output)
        self.assertRegex(output, r"\npool .* ns\n")


@unittest.skipUnless("QUARRY_BENCH" in os.environ, "needs -Dbenchmarks=enabled")
class Benchmark(ProgramTest):
    def bench(self, *arguments, **options):
        self.write_log()
        report = self.folder / "report.json"
        command = [os.environ["QUARRY_BENCH"], "--traces", self.folder, "--json", report]
        result = self.run_program(*command, "--device", "host", *arguments, **options)
        return result.stdout, json.loads(report.read_text())

    def test_it_judges_what_it_measured_and_nothing_else(self):
        output, report = self.bench("-a", "pool", "-s", "replay,limits,factories", "--thorough")
        verdicts = {target["name"]: target["verdict"] for target in report["targets"]}
        self.assertEqual(verdicts["reserved over live: the worst trace"], "missed")  # A tiny log.
        self.assertEqual(verdicts["warm replay: times faster than the best peer"], "not measured")
        for title in report["tables"]:
            self.assertIn(title, output)

    def test_a_failed_allocator_does_not_lose_the_next(self):
        _, report = self.bench("-a", "puddle", "pool", "-s", "replay", succeeds=False)
        self.assertEqual(len(report["failures"]), 1)
        self.assertEqual(list(report["tables"]["First pass, ms"]), ["pool"])

    def test_the_plot_has_a_point_for_each_allocator(self):
        self.bench("-a", "pool", "direct", "-s", "replay", "--thorough")
        plot = [sys.executable, SOURCE / "tools/scripts/plot.py", self.folder / "report.json"]
        svg = ElementTree.fromstring(self.run_program(*plot).stdout)
        self.assertEqual(len(svg.findall("{*}circle")), 2)
