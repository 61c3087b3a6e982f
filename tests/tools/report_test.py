"""`quarry report`, and its page in a real browser."""

import csv
import json
import os
import re
import shutil
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import pytest
from programs import QUARRY, SMALL_LOG, TRACES, run_program, write_log

BROWSER = next(filter(shutil.which, ("chromium", "chromium-browser", "google-chrome")), None)
OUTPUT = Path("report.html")

needs_browser = pytest.mark.skipif(not BROWSER, reason="needs Chromium")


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


def report(*arguments, output=OUTPUT, **options):
    command = [QUARRY, "report", "--device", "host", "-o", output]
    return run_program(*command, *arguments, **options)


def read_figures():
    return json.loads(Page(OUTPUT.read_text()).texts["figures"][0])


def test_the_page_of_a_long_log_is_small_and_keeps_its_peak():
    pair = "1,0,allocate,0x10,{0},0\n1,0,free,0x10,{0},0\n".format
    report(write_log(SMALL_LOG + pair(8) * 70_001 + pair(10**6) + pair(8) * 50_000))
    figures = read_figures()
    assert OUTPUT.stat().st_size < 100_000
    assert figures["peakEvent"] == 140_006
    assert max(figures["liveHighs"]) == 1_001_000
    assert max(figures["allocators"][0]["reserved"]) == 1024 + 1_000_192


def test_the_page_refers_to_nothing_outside_it():
    report(write_log())
    assert not re.search(r"src=|href=|url\(|@import|fetch\(", OUTPUT.read_text())


def test_it_never_writes_over_the_log():
    log = write_log()
    Path("soft").symlink_to(log)
    Path("hard").hardlink_to(log)
    for name in ("log.csv", "soft", "hard"):
        result = report(log, output=name, succeeds=False)
        assert "would overwrite the log" in result.stderr
    report(log, "-a", f"pool:trace={log}", succeeds=False)
    assert log.read_text() == SMALL_LOG


def test_an_output_that_cannot_be_written_is_named_with_the_cause():
    for output, cause in (
        (Path("absent/report.html"), "No such file"),
        (Path.cwd(), "Is a directory"),
        ("/dev/full", "No space left"),
    ):
        result = report(write_log(), output=output, succeeds=False)
        assert f"cannot write {output}: {cause}" in result.stderr


def test_bad_input_leaves_an_older_report_alone():
    OUTPUT.write_text("older")
    for arguments, cause in (
        ([write_log("", "empty.csv")], "empty.csv: it is empty"),
        ([write_log(SMALL_LOG.splitlines()[0], "header.csv")], "holds no allocation"),
        ([write_log(), "-a", "puddle"], "puddle"),
    ):
        assert cause in report(*arguments, succeeds=False).stderr
    assert OUTPUT.read_text() == "older"


def test_a_strategy_that_fails_verification_is_not_advised():
    plugin = ["--load", os.environ["QUARRY_PLUGIN"], "-a", "overlapping", "-a", "pool"]
    result = report(write_log(), *plugin, "--verify", succeeds=False)
    assert "overlapping: verification failed" in result.stderr
    assert "Use pool." in result.stdout


def render():
    """The page once its script has run, which must log no error."""
    result = run_program(
        BROWSER,
        "--headless",
        "--no-sandbox",  # Chromium has none for root.
        "--disable-gpu",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--enable-logging=stderr",
        f"--user-data-dir={Path.cwd()}/browser",
        "--dump-dom",
        OUTPUT.absolute().as_uri(),
        timeout=120,
    )
    assert ":CONSOLE" not in result.stderr
    drawn = re.sub(r"<script.*?</script>", "", result.stdout, flags=re.DOTALL)
    assert not re.search("NaN|undefined|Infinity", drawn)
    return Page(result.stdout)


@needs_browser
def test_it_draws_a_real_log_and_an_allocator_that_fails_on_it():
    log = TRACES / "vision-four-streams.csv"
    report(log, "-a", "pool", "-a", "pool:limit=1GiB", succeeds=False)
    page = render()

    rows = csv.DictReader(log.read_text().splitlines())
    blocks = [row for row in rows if row["Action"] == "allocate"]
    for stream, count in Counter(row["Stream"] for row in blocks).items():
        assert f"{count:,}" in page.texts["streams"], stream
    largest = max(int(row["Size"]) for row in blocks)
    assert f"{largest / 2**20:.2f} MiB" in page.texts["largest"]
    classes = {(int(row["Size"]) - 1).bit_length() for row in blocks}
    assert page.tags["sizes", "tr"] == 1 + len(classes)

    assert page.texts["advice"][:2] == ["Use", "pool"]
    assert re.search("1GiB failed at event .*out of memory", " ".join(page.texts["allocators"]))
    assert page.tags["timeline", "path"] == 5  # Live twice, two lines and a cross.
    assert page.tags["maps", "rect"] == len(read_figures()["allocators"][0]["pieces"])
    assert "failed before the peak." in page.texts["maps"]


@needs_browser
def test_users_text_stays_text():
    markup = "<!--<script><img src=x onerror=console.log(1)>&amp;\"'"
    log = write_log(SMALL_LOG + "1,0,allo", markup + os.fsdecode(b"\xff"))
    Path("<").mkdir()
    spec = f"direct:limit=1KiB,trace={Path.cwd()}/</script>{markup}"
    report(log, "-a", spec, succeeds=False)
    page = render()
    assert page.texts["log"] == [markup + "\N{REPLACEMENT CHARACTER}"]
    assert spec in page.texts["allocators"]
    assert "img" not in [tag for _, tag in page.tags]
    assert "cut off" in page.texts["warnings"][0]
    assert page.texts["advice"] == ["No allocator got through the log."]


@needs_browser
def test_it_shows_who_holds_memory_at_the_peak_and_what_was_never_freed():
    markup = "<img src=x onerror=console.log(1)>"
    rows = ["Thread,Time,Action,Pointer,Size,Stream,Device,Label"]
    rows += [f"1,0,allocate,0x{n + 1:x}00,1,0,0,tenant {n}" for n in range(30)]
    rows += [
        "1,0,allocate,0x1,2048,0,0,weights",
        f"1,0,allocate,0x2,4096,0,0,{markup}",
        "1,0,free,0x2,4096,0,0,",
        "1,0,allocate,0x3,1024,0,0,",
    ]
    report(write_log("\n".join(rows) + "\n"))
    page = render()
    assert page.texts["labels"][5:20] == [
        *(markup, "1", "4.00 KiB", "4.00 KiB", "0 B"),
        *("weights", "1", "2.00 KiB", "2.00 KiB", "2.00 KiB"),
        *("no label", "1", "1.00 KiB", "0 B", "1.00 KiB"),
    ]
    last_row = page.texts["labels"].index("13 others")
    assert page.texts["labels"][last_row:][:4] == ["13 others", "13", "13 B", "13 B"]
    assert page.tags["label-chart", "path"] == 9
    assert read_figures()["labels"]["points"][31][:4] == [4096, 2048, 0, 1]
    assert "img" not in [tag for _, tag in page.tags]


def test_a_small_leak_is_listed_beside_many_larger_holders():
    rows = ["Thread,Time,Action,Pointer,Size,Stream,Device,Label"]
    for action in ("allocate", "free"):
        rows += [f"1,0,{action},0x{n + 1:x}00,4096,0,0,layer {n}" for n in range(30)]
    report(write_log("\n".join([*rows, "1,0,allocate,0x1,8,0,0,leak\n"])))
    labels = read_figures()["labels"]
    assert [(each["name"], each["atEnd"]) for each in labels["listed"][20:]] == [("leak", 8)]
    assert (labels["others"]["allocations"], labels["others"]["atEnd"]) == (10, 0)
