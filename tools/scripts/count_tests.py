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


def outcomes(program: dict[str, Any], build: Path) -> list[tuple[str, str]]:
    """Names each case beside its outcome.

    GoogleTest and pytest list their cases in NAME.xml. Any other program is one case.
    """
    name = re.split(":| / ", program["name"])[-1]  # Meson puts the suite and the project first.
    try:
        listed = ElementTree.parse(build / f"{name}.xml").iter("testcase")
        cases = [(f"{name}: {case.get('name')}", outcome(case)) for case in listed]
    except FileNotFoundError:
        cases = [(name, {"OK": "passed", "SKIP": "skipped"}.get(program["result"], "failed"))]
    except ElementTree.ParseError:
        cases = []
    # A program may run no case at all, or crash after its cases have passed.
    has_failure = any(kind == "failed" for _, kind in cases)
    if not cases or (program["result"] not in ("OK", "SKIP") and not has_failure):
        cases.append((name, "failed"))
    return cases


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the build folder")
    build = parser.parse_args().build
    programs = map(json.loads, (build / "meson-logs/testlog.json").read_text().splitlines())
    cases = [case for program in programs for case in outcomes(program, build)]
    # Meson shows only the end of a program's output, which may not name them.
    sys.stderr.writelines(f"failed: {name}\n" for name, kind in cases if kind == "failed")
    counts = Counter(kind for _, kind in cases)
    print(", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped")))
    return 1 if counts["failed"] or not counts else 0


if __name__ == "__main__":
    sys.exit(main())
