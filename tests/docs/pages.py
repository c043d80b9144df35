"""The manual's pages, as Markdown tokens."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("motet/**/*.md")])


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    is_tested: bool
    """False if a comment such as `<!-- not tested: it needs a GPU -->` comes before the block."""


def name_of(page):
    return str(page.relative_to(ROOT))


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def inline_tokens(page):
    return [child for token in tokens(page) for child in token.children or []]


def code_blocks(page):
    return [
        Block(token.info, token.content, not before.content.startswith("<!-- not tested: "))
        for before, token in itertools.pairwise(tokens(page))
        if token.type == "fence" and token.info in ("sh", "python")
    ]
