"""Every link in a Markdown file, and every mention of a page elsewhere, leads somewhere."""

import os
import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
OURS = (".ci", ".github", "charts", "deploy", "docs", "loadgen", "picker", "proto", "tests")

FENCED = re.compile(r"^ *(`{3,}).*?^ *\1", re.MULTILINE | re.DOTALL)
INLINE_CODE = re.compile(r"`[^`\n]*`")
HEADING = re.compile(r"^#{1,6} +(.*)", re.MULTILINE)
HTML_ANCHOR = re.compile(r'<a (?:id|name)="([^"]+)"')
# An inline link or image, a link's definition, or either in HTML.
LINK = re.compile(r'\]\(<?([^)\s>]+)|^\[[^\]]+\]: +(\S+)|\b(?:href|src)="([^"]+)"', re.MULTILINE)
ABSOLUTE = re.compile(r"[a-z]+:")
MENTION = re.compile(
    r"(?<![\w/.-])(?:docs/[\w/.-]+|CONTRIBUTING|CHANGELOG|SECURITY)\.md(?:#[\w-]+)?"
)


def files():
    yield from (path for path in ROOT.iterdir() if path.is_file())
    for top in OURS:
        for path in (ROOT / top).rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                yield path


FILES = sorted(files())
PAGES = [path for path in FILES if path.suffix == ".md"]


def anchors(text):
    """The anchors that GitHub gives a page. A repeated heading gets -1, -2 and so on."""
    text = FENCED.sub("", text)
    found, seen = set(HTML_ANCHOR.findall(text)), Counter()
    for heading in HEADING.findall(text):
        words = re.sub(r"\]\([^)]*\)", "", heading).strip().lower()
        slug = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
        seen[slug] += 1
    return found


def links(text):
    found = map("".join, LINK.findall(INLINE_CODE.sub("", FENCED.sub("", text))))
    return [link for link in found if not ABSOLUTE.match(link)]


@cache
def read(path):
    return path.read_text(encoding="utf-8", errors="replace")


def target(link, page):
    name = unquote(link.partition("#")[0])
    return Path(os.path.normpath(page.parent / name)) if name else page


def is_broken(link, page):
    path, anchor = target(link, page), link.partition("#")[2]
    if not path.exists():
        return True
    return bool(anchor) and path.suffix == ".md" and anchor not in anchors(read(path))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_images_lead_somewhere(page):
    assert [link for link in links(read(page)) if is_broken(link, page)] == []


def test_pages_that_other_files_name_exist():
    mentions = [(path, each) for path in FILES for each in MENTION.findall(read(path))]

    assert any(path.suffix == ".py" for path, _ in mentions)
    assert [f"{path}: {each}" for path, each in mentions if is_broken(each, README)] == []


def test_every_page_and_picture_is_reached_from_the_readme():
    reached, waiting = {README}, [README]
    while waiting:
        page = waiting.pop()
        found = {target(link, page) for link in links(read(page))} - reached
        reached |= found
        waiting += found.intersection(PAGES)

    assert {path for path in FILES if ROOT / "docs" in path.parents} - reached == set()


def test_a_missing_file_picture_or_anchor_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `cost` rule, in full\n## Again\n## Again\n```sh\n# Comment\n[a](in-code)\n```\n"
        "[a](#the-cost-rule-in-full) [a](page.md#again-1) [a](https://example.com) `[a](in-code)`\n"
        "[a](#comment) [two\nlines](gone.md) ![a](gone.png)\n[name]: page.md#again-2\n"
    )

    broken = [link for link in links(read(page)) if is_broken(link, page)]

    assert broken == ["#comment", "gone.md", "gone.png", "page.md#again-2"]
