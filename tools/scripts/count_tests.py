"""Counts the cases in Meson's JUnit report, where Meson's own summary counts whole programs."""

import sys
from collections import Counter
from xml.etree import ElementTree


def outcome(case: ElementTree.Element) -> str:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    if case.find("skipped") is not None or case.get("status") == "notrun":
        return "skipped"
    return "passed"


def main(report: str) -> int:
    counts = Counter(outcome(case) for case in ElementTree.parse(report).iter("testcase"))
    print(", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped")))
    return 1 if counts["failed"] or not counts else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
