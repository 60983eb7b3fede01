"""Reads the README and the pages under docs/: their samples, links and anchors."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))
MARK = re.compile(r"<!-- test: (.*?) -->")


@dataclass(frozen=True)
class Sample:
    page: Path
    line: int
    language: str
    code: str
    mark: str
    """From a `<!-- test: MARK -->` just above it."""
    pool_file: str
    """The last TOML sample above it on its page that has profiles, if any."""

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def samples_of(page):
    mark = pool_file = ""
    for token in tokens(page):
        if token.type in ("fence", "code_block"):
            yield Sample(page, token.map[0] + 1, token.info.strip(), token.content, mark, pool_file)
            if token.info.strip() == "toml" and "[profiles." in token.content:
                pool_file = token.content
        found = token.type == "html_block" and MARK.match(token.content)
        mark = found[1] if found else ""


def samples(*languages, marks=None):
    return [
        sample
        for page in PAGES
        for sample in samples_of(page)
        if (not languages or sample.language in languages) and (marks is None or sample.mark in marks)
    ]


def _inline(page):
    return (child for token in tokens(page) for child in token.children or ())


def links(page):
    return [
        each.attrs.get("href") or each.attrs["src"] for each in _inline(page) if each.type in ("link_open", "image")
    ]


def code_spans(page):
    """What the page sets in code type, outside its samples."""
    return [each.content for each in _inline(page) if each.type == "code_inline"]


def code_words(page):
    return {word for span in code_spans(page) for word in re.findall(r"[\w-]+", span)}


def anchors(page):
    """As GitHub makes them from headings."""
    seen = Counter()
    for opening, heading in zip(tokens(page), tokens(page)[1:], strict=False):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            slug = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1
