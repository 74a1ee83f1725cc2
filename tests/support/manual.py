"""The blocks of code in the README and the manual."""

import re
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).resolve().parents[2]
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


class Block(NamedTuple):
    name: str  # the page, and the block's number among its blocks of that language
    language: str
    text: str


def blocks_of(page):
    seen = []
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.M | re.S):
        seen.append(language)
        yield Block(f"{page.stem}-{seen.count(language)}", language, text)


BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def in_language(language):
    return {block.name: block.text for block in BLOCKS if block.language == language}
