"""The manual's pages, as headings, prose and fenced blocks."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from tests.harness.commands import ROOT


@dataclass(frozen=True)
class Block:
    page: str
    anchor: str
    line: int
    language: str
    text: str

    def __str__(self) -> str:
        return f"{self.page}:{self.line}"


@dataclass
class Page:
    path: Path
    prose: str = ""
    anchors: list[str] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)


def read(path: Path) -> Page:
    page, lines = Page(path), enumerate(path.read_text().splitlines(keepends=True), 1)
    for number, line in lines:
        if line.lstrip().startswith("```"):
            text = ""
            for _, inner in lines:
                if inner.strip() == "```":
                    break
                text += inner
            page.blocks.append(Block(path.name, page.anchors[-1], number, line.strip()[3:], text))
            continue
        page.prose += line
        if heading := re.match(r"#+ (.*)", line):
            # As GitHub makes them.
            name = re.sub(r"[^\w -]", "", heading[1].lower()).replace(" ", "-")
            repeats = sum(bool(re.fullmatch(rf"{name}(-\d+)?", old)) for old in page.anchors)
            page.anchors.append(f"{name}-{repeats}" if repeats else name)
    return page


PATHS = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {path.name: read(path) for path in PATHS}
BLOCKS = [block for page in PAGES.values() for block in page.blocks]
