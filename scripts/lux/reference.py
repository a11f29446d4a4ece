#!/usr/bin/env python3
"""Write the part of docs/lux-library.md that lists the standard library; with --check, fail if it is out of date."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def section(path: Path) -> str:
    text, rows = path.read_text(), []
    for comment, signature in re.findall(r"((?:^## .*\n)*)^(?:fn|codec) ([a-z].*?\)) \{", text, re.MULTILINE):
        if not comment:
            sys.exit(f"{path}: {signature} has no comment")
        rows.append(f"- `{signature}`: {comment[3:].replace(chr(10) + '## ', ' ')}")
    return f"\n## {path.stem}\n\n{text.splitlines()[0][2:]}\n\n{''.join(rows)}"


if __name__ == "__main__":
    page = ROOT / "docs/lux-library.md"
    old = page.read_text()
    files = sorted((ROOT / "crates/flowg-lux/std").glob("*.lux"), key=lambda path: (path.stem != "core", path.stem))
    new = old[: old.index("-->\n") + 4] + "".join(map(section, files))
    if "--check" not in sys.argv:
        page.write_text(new)
    elif new != old:
        sys.exit(f"{page} is out of date: run {sys.argv[0]}")
