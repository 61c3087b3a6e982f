"""Joins source files into a few large ones, so that their headers are compiled far less often.

A compiler's messages still name the original files and lines. A file that defines a macro cannot be
joined, since the macro would reach the others, or come too late for a header.
"""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path

# After a #line, g++ takes the text for a header's, whose classes must not use an unnamed namespace.
PRELUDE = '#pragma GCC diagnostic ignored "-Wsubobject-linkage"\n'


def text_of(file: Path, number: int) -> str:
    """A test keeps all its names in an unnamed namespace. That goes into a namespace of its own, so
    that two tests can use the same name. Other files must not, and the compiler says if they do."""
    text = file.read_text()
    if file.stem.endswith("_test"):
        text = re.sub(r"(?m)^namespace \{$", f"namespace file_{number} {{ namespace {{", text)
        text = re.sub(r"(?m)^\}  // namespace$", "}}", text)
    return f"#line 1 {json.dumps(str(file), ensure_ascii=False)}\n{text}\n"


def join(sources: Sequence[Path], outputs: Sequence[Path]) -> None:
    """Neighbours stay together, as they include the same headers."""
    texts = [text_of(file, number) for number, file in enumerate(sources)]
    for part, output in enumerate(outputs):
        start, end = (each * len(texts) // len(outputs) for each in (part, part + 1))
        text = PRELUDE + "".join(texts[start:end])
        if not output.exists() or output.read_text() != text:  # Or it would be compiled again.
            output.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", type=Path, nargs="+", required=True)
    parser.add_argument("--outputs", type=Path, nargs="+", required=True)
    arguments = parser.parse_args()
    join(arguments.sources, arguments.outputs)


if __name__ == "__main__":
    main()
