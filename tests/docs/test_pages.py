"""The manual's generated pages are fresh, its links resolve, and its configs load."""

import re

import pytest
import yaml

from generate_docs import pages
from helpers.support import ROOT
from opwatch.config import load_config
from references.models import built_in_plugins

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them, which numbers a repeated heading."""
    seen = []
    for heading in re.findall(r"^#+ (.+)", prose(page), re.MULTILINE):
        anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        yield f"{anchor}-{seen.count(anchor)}" if anchor in seen else anchor
        seen.append(anchor)


def local_links(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text):
        path, _, anchor = link.partition("#")
        yield link, (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [
        link
        for link, target, anchor in local_links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


def test_the_generated_pages_are_fresh():
    for path, text in pages().items():
        assert path.read_text(encoding="utf-8") == text, "run python scripts/generate_docs.py"


@each_page
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "# The `core`'s events\n```sh\n# comment\n```\n"
        "[a](#the-cores-events) [b](a.md#comment) [`c`](gone.md) `[d](code)`\n"
    )
    assert broken_links(page) == ["a.md#comment", "gone.md"]


def test_the_readme_leads_to_every_page():
    reached = [PAGES[0]]
    for page in reached:
        reached += {target for _, target, _ in local_links(page)} & set(PAGES) - set(reached)
    assert set(reached) == set(PAGES)


def test_the_configs_of_built_in_plugins_load():
    built_in = {plugin.name for plugin in built_in_plugins()}
    shown = set()
    for page in PAGES:
        for language, block in FENCED.findall(page.read_text(encoding="utf-8")):
            config = yaml.safe_load(block) if language == "yaml" else None
            plugins = (config or {}).get("plugins", {})
            used = {(options or {}).get("use", key) for key, options in plugins.items()}
            if config and used <= built_in:  # the others need the reader's own plugin
                load_config(config)
                shown |= used
    assert shown == built_in
