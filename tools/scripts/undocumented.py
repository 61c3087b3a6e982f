"""Reads Doxygen's XML, and fails on the undocumented names that Doxygen does not warn of."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

# Doxygen warns of a class only if that has members, and never of the other kinds.
KINDS = ("class", "struct", "concept", "namespace")
QUERIES = [*(f"compounddef[@kind='{kind}']" for kind in KINDS), ".//enumvalue"]


def undocumented(file: Path) -> Iterator[str]:
    tree = ElementTree.parse(file)
    for item in (item for query in QUERIES for item in tree.iterfind(query)):
        has_comment = item.findall("briefdescription/*") or item.findall("detaileddescription/*")
        if not has_comment and item.get("prot") != "private":
            yield item.findtext("compoundname") or item.findtext("name", "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="the XML files")
    names = [name for file in parser.parse_args().files for name in undocumented(file)]
    for name in names:
        print(f"error: {name} is not documented.", file=sys.stderr)
    return 1 if names else 0


if __name__ == "__main__":
    sys.exit(main())
