"""`quarry report`, and its page in a real browser."""

import csv
import json
import os
import re
import shutil
import unittest
from collections import Counter
from html.parser import HTMLParser

from programs import QUARRY, SMALL_LOG, TRACES, ProgramTest

BROWSER = next(filter(shutil.which, ("chromium", "chromium-browser", "google-chrome")), None)


class Page(HTMLParser):
    """The tags and the pieces of text in a page, under the id that was seen last."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.place = Counter(), {}, None
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.place = dict(attributes).get("id", self.place)
        self.tags[self.place, tag] += 1

    def handle_data(self, data):
        if data.strip():
            self.texts.setdefault(self.place, []).append(data.strip())


class ReportTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.output = self.folder / "report.html"

    def report(self, *arguments, output=None, **options):
        command = [QUARRY, "report", "--device", "host", "-o", output or self.output]
        return self.run_program(*command, *arguments, **options)

    def figures(self):
        return json.loads(Page(self.output.read_text()).texts["figures"][0])


class Command(ReportTest):
    def test_the_page_of_a_long_log_is_small_and_keeps_its_peak(self):
        pair = "1,0,allocate,0x10,{0},0\n1,0,free,0x10,{0},0\n".format
        self.report(self.write_log(SMALL_LOG + pair(8) * 70_001 + pair(10**6) + pair(8) * 50_000))
        figures = self.figures()
        self.assertLess(self.output.stat().st_size, 100_000)
        self.assertEqual(figures["peakEvent"], 140_006)
        self.assertEqual(max(figures["liveHighs"]), 1_001_000)
        self.assertEqual(max(figures["allocators"][0]["reserved"]), 1024 + 1_000_192)

    def test_the_page_refers_to_nothing_outside_it(self):
        self.report(self.write_log())
        self.assertNotRegex(self.output.read_text(), r"src=|href=|url\(|@import|fetch\(")

    def test_it_never_writes_over_the_log(self):
        log = self.write_log()
        (self.folder / "soft").symlink_to(log)
        (self.folder / "hard").hardlink_to(log)
        for name in ("log.csv", "soft", "hard"):
            result = self.report(log, output=self.folder / name, succeeds=False)
            self.assertIn("would overwrite the log", result.stderr)
        self.report(log, "-a", f"pool:trace={log}", succeeds=False)
        self.assertEqual(log.read_text(), SMALL_LOG)

    def test_an_output_that_cannot_be_written_is_named_with_the_cause(self):
        for output, cause in (
            (self.folder / "absent/report.html", "No such file"),
            (self.folder, "Is a directory"),
            ("/dev/full", "No space left"),
        ):
            result = self.report(self.write_log(), output=output, succeeds=False)
            self.assertIn(f"cannot write {output}: {cause}", result.stderr)

    def test_bad_input_leaves_an_older_report_alone(self):
        self.output.write_text("older")
        for arguments, cause in (
            ([self.write_log("", "empty.csv")], "empty.csv: it is empty"),
            ([self.write_log(SMALL_LOG.splitlines()[0], "header.csv")], "holds no allocation"),
            ([self.write_log(), "-a", "puddle"], "puddle"),
        ):
            self.assertIn(cause, self.report(*arguments, succeeds=False).stderr)
        self.assertEqual(self.output.read_text(), "older")

    def test_a_strategy_that_fails_verification_is_not_advised(self):
        plugin = ["--load", os.environ["QUARRY_PLUGIN"], "-a", "overlapping", "-a", "pool"]
        result = self.report(self.write_log(), *plugin, "--verify", succeeds=False)
        self.assertIn("overlapping: verification failed", result.stderr)
        self.assertIn("Use pool.", result.stdout)


@unittest.skipUnless(BROWSER, "needs Chromium")
class InABrowser(ReportTest):
    def render(self):
        """The page once its script has run, which must log no error."""
        result = self.run_program(
            BROWSER,
            "--headless",
            "--no-sandbox",  # Chromium has none for root.
            "--disable-gpu",
            "--disable-background-networking",
            "--host-resolver-rules=MAP * ~NOTFOUND",
            "--enable-logging=stderr",
            f"--user-data-dir={self.folder}/browser",
            "--dump-dom",
            self.output.as_uri(),
            timeout=120,
        )
        self.assertNotIn(":CONSOLE", result.stderr)
        drawn = re.sub(r"<script.*?</script>", "", result.stdout, flags=re.DOTALL)
        self.assertNotRegex(drawn, "NaN|undefined|Infinity")
        return Page(result.stdout)

    def test_it_draws_a_real_log_and_an_allocator_that_fails_on_it(self):
        log = TRACES / "vision-four-streams.csv"
        self.report(log, "-a", "pool", "-a", "pool:limit=1GiB", succeeds=False)
        page = self.render()

        rows = csv.DictReader(log.read_text().splitlines())
        blocks = [row for row in rows if row["Action"] == "allocate"]
        for stream, count in Counter(row["Stream"] for row in blocks).items():
            self.assertIn(f"{count:,}", page.texts["streams"], stream)
        largest = max(int(row["Size"]) for row in blocks)
        self.assertIn(f"{largest / 2**20:.2f} MiB", page.texts["largest"])
        classes = {(int(row["Size"]) - 1).bit_length() for row in blocks}
        self.assertEqual(page.tags["sizes", "tr"], 1 + len(classes))

        self.assertEqual(page.texts["advice"][:2], ["Use", "pool"])
        self.assertRegex(" ".join(page.texts["allocators"]), "1GiB failed at event .*out of memory")
        self.assertEqual(page.tags["timeline", "path"], 5)  # Live twice, two lines and a cross.
        self.assertEqual(page.tags["maps", "rect"], len(self.figures()["allocators"][0]["pieces"]))
        self.assertIn("failed before the peak.", page.texts["maps"])

    def test_users_text_stays_text(self):
        markup = "<!--<script><img src=x onerror=console.log(1)>&amp;\"'"
        log = self.write_log(SMALL_LOG + "1,0,allo", markup + os.fsdecode(b"\xff"))
        (self.folder / "<").mkdir()
        spec = f"direct:limit=1,trace={self.folder}/</script>{markup}"
        self.report(log, "-a", spec, succeeds=False)
        page = self.render()
        self.assertEqual(page.texts["log"], [markup + "\N{REPLACEMENT CHARACTER}"])
        self.assertIn(spec, page.texts["allocators"])
        self.assertNotIn("img", [tag for _, tag in page.tags])
        self.assertIn("cut off", page.texts["warnings"][0])
        self.assertEqual(page.texts["advice"], ["No allocator got through the log."])
