"""Everything that the manual points to exists: pages, headings, source files and flags."""

import itertools
import re
import shlex
from urllib.parse import unquote, urlsplit

import pytest
import typer

from motet.cli import app
from tests.docs.pages import PAGES, ROOT, code_blocks, inline_tokens, name_of, tokens

CODE_TOURS = [ROOT / f"docs/{name}.md" for name in ("architecture", "contributing", "scheduling")]
SOURCE_PATH = re.compile(r"[\w.]+/(?:[\w.]+/)*(?:\w+\.py)?")


def anchors(page):
    """The ids that GitHub gives to the page's headings."""
    return {
        re.sub(r"[^\w\- ]", "", title.content.lower()).replace(" ", "-")
        for opening, title in itertools.pairwise(tokens(page))
        if opening.type == "heading_open"
    }


def leads_somewhere(link, page):
    url = urlsplit(link)
    if url.scheme:
        return True  # the tests use no network
    target = page.parent / unquote(url.path) if url.path else page
    return target.exists() and (not url.fragment or unquote(url.fragment) in anchors(target))


def motet_commands(page):
    """Yield the arguments of each `motet` command in the page's shell blocks."""
    for block in code_blocks(page):
        script = block.code.replace("\\\n", " ")
        for line in re.findall(r"(?:^|\| )(?:scripts/)?motet ([^|>\n]*)", script, re.MULTILINE):
            yield shlex.split(line, comments=True)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_a_file_and_a_heading(page):
    links = [token.attrGet("href") or token.attrGet("src") for token in inline_tokens(page)]
    assert [link for link in links if link and not leads_somewhere(link, page)] == []


@pytest.mark.parametrize("page", CODE_TOURS, ids=name_of)
def test_the_source_files_that_a_page_names_exist(page):
    spans = [token.content for token in inline_tokens(page) if token.type == "code_inline"]
    paths = [span for span in spans if SOURCE_PATH.fullmatch(span)]
    assert paths
    assert [p for p in paths if not ((ROOT / p).exists() or (ROOT / "motet" / p).exists())] == []


def test_every_command_in_the_manual_has_the_flags_that_it_is_given():
    root = typer.main.get_command(app)
    commands = [arguments for page in PAGES for arguments in motet_commands(page)]
    assert commands
    for arguments in commands:
        command, words = root, iter(arguments)
        while hasattr(command, "commands"):
            command = command.commands[next(words)]
        known = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        own_words = itertools.takewhile(lambda word: word != "--", words)
        flags = {word.partition("=")[0] for word in own_words if re.match(r"--?[a-z]", word)}
        assert flags <= known, shlex.join(arguments)
