"""Counts the cases of the latest `meson test`, whose own summary counts whole programs."""

import argparse
import json
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any
from xml.etree import ElementTree


def outcome(case: ElementTree.Element) -> str:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    if case.find("skipped") is not None or case.get("status") == "notrun":
        return "skipped"
    return "passed"


def outcomes(program: dict[str, Any], build: Path) -> list[str]:
    """GoogleTest and pytest list their cases in NAME.xml. Any other program is one case."""
    name = re.split(":| / ", program["name"])[-1]  # Meson puts the suite and the project first.
    try:
        cases = [
            outcome(case) for case in ElementTree.parse(build / f"{name}.xml").iter("testcase")
        ]
    except FileNotFoundError:
        cases = [{"OK": "passed", "SKIP": "skipped"}.get(program["result"], "failed")]
    except ElementTree.ParseError:
        cases = []
    # A program may run no case at all, or crash after its cases have passed.
    if not cases or (program["result"] not in ("OK", "SKIP") and "failed" not in cases):
        cases.append("failed")
    return cases


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the build folder")
    build = parser.parse_args().build
    programs = map(json.loads, (build / "meson-logs/testlog.json").read_text().splitlines())
    counts = Counter(case for program in programs for case in outcomes(program, build))
    print(", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped")))
    return 1 if counts["failed"] or not counts else 0


if __name__ == "__main__":
    sys.exit(main())
