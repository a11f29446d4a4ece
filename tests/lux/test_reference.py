"""docs/lux-library.md lists the standard library as its comments describe it. Run this file to write that part."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/lux-library.md"


def section(path: Path) -> str:
    text, rows = path.read_text(), []
    for comment, signature in re.findall(r"((?:^## .*\n)*)^(?:fn|codec) ([a-z].*?\)) \{", text, re.MULTILINE):
        assert comment, f"{path}: {signature} has no comment"
        rows.append(f"- `{signature}`: {comment[3:].replace(chr(10) + '## ', ' ')}")
    return f"\n## {path.stem}\n\n{text.splitlines()[0][2:]}\n\n{''.join(rows)}"


def page() -> str:
    old = PAGE.read_text()
    files = sorted(
        (ROOT / "crates/flowg-lux/std").glob("[a-z]*.lux"), key=lambda path: (path.stem != "core", path.stem)
    )
    return old[: old.index("-->\n") + 4] + "".join(map(section, files))


def test_the_page_is_up_to_date() -> None:
    assert PAGE.read_text() == page(), f"run python3 {__file__}"


if __name__ == "__main__":
    PAGE.write_text(page())
