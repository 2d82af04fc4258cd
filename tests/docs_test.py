"""Holds the docs to the product: their links, the code that they name, and their commands."""

import functools
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.support.commands import output_of
from tests.support.server import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
FLAG = r"(?<![\w-])--[a-z][a-z-]+"
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
SOURCE_PATH = r"(?:kernels|proto|router|services|tests|worker)/[\w./-]*"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page: Path) -> str:
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@functools.cache
def help_of(*command: str) -> str:
    return output_of(*command, "--help")


def commands() -> list[str]:
    return re.findall(r"^  (\w+)  ", help_of().partition("SUBCOMMANDS")[2], re.MULTILINE)


def flags_of(command: str) -> set[str]:
    """Those that head an entry of its help, and not those that a description mentions."""
    heads = re.findall(r"^ {2,12}(-\S+(?: +-\S+)*)", help_of(command), re.MULTILINE)
    return set(re.findall(FLAG, " ".join(heads)))


def baton_calls(page: Path) -> Iterator[list[str]]:
    """The words after `baton`, in shell blocks and in running text."""
    blocks = [text for language, text in CODE_BLOCK.findall(page.read_text()) if language == "sh"]
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    for line in [*lines, *re.findall(r"`([^`]+)`", prose(page))]:
        call = re.search(r"(?:^|\| |-- |bin/)baton ([a-z].*)|^\./dev (serve.*)", line)
        if call:
            yield shlex.split(call[1] or call[2], comments=True)


@each_page
def test_links_lead_somewhere(page: Path) -> None:
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_source_paths_exist(page: Path) -> None:
    paths = re.findall(rf"`({SOURCE_PATH})`", prose(page))
    assert [p for p in paths if "FOLDER" not in p and not (REPOSITORY / p).exists()] == []


def test_the_names_in_extending_are_in_the_files_that_it_names() -> None:
    text = prose(REPOSITORY / "docs/extending.md")
    files = [REPOSITORY / path for path in re.findall(rf"`({SOURCE_PATH})`", text)]
    words = {w for file in files if file.is_file() for w in re.findall(r"\w+", file.read_text())}
    assert set(re.findall(r"`(\w+)`", text)) - words == set()


def test_commands_use_flags_that_exist() -> None:
    calls = [(page.name, call) for page in PAGES for call in baton_calls(page)]
    assert {command for _, (command, *_) in calls} == set(commands())
    for page, (command, *words) in calls:
        assert set(re.findall(FLAG, " ".join(words))) <= flags_of(command), (page, command)


def test_the_reference_has_the_flags_of_the_help_and_no_others() -> None:
    documented = set(re.findall(FLAG, (REPOSITORY / "docs/cli.md").read_text()))
    assert documented == {"--version"}.union(*map(flags_of, commands()))


def test_the_reference_has_the_defaults_of_the_help() -> None:
    entry = rf"^ +({FLAG}) \S+ \[([^\]\s]+)\]"
    shown = {
        pair for command in commands() for pair in re.findall(entry, help_of(command), re.MULTILINE)
    }
    row = rf"^\| `({FLAG})` \| `?([\d.]+|(?<=`)[^`]+)`? \|"
    stated = set(re.findall(row, (REPOSITORY / "docs/cli.md").read_text(), re.MULTILINE))
    assert len(stated) > 20
    assert stated - shown == set()
