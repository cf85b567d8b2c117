"""Every example runs, every link leads somewhere, and the API reference is up to date."""

import doctest
import re
import shlex
import sys
import textwrap
import types
from pathlib import Path
from urllib.parse import unquote, urlsplit

import jax
import numpy as np
import pytest

import jaxplan as jp
from docs import generate_api
from jaxplan.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ENTRIES = [entry for entries in generate_api.sections().values() for entry in entries]
BLOCK = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"\s*# (\w+\.(?:py|yaml))\n")
LINK = re.compile(r"""(?:\]\(|\b(?:src|srcset|href)="|^\[[^]]+\]: +)([^\s)"]+)""", re.MULTILINE)


def blocks(text):
    """Each block's language and code, padded so that a traceback gives the page's line numbers."""
    return [
        (block[2], "\n" * text.count("\n", 0, block.start(3)) + textwrap.dedent(block[3]))
        for block in BLOCK.finditer(text)
    ]


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """The fragments that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    def resolves(url):
        target = page.parent / unquote(url.path) if url.path else page
        if url.fragment and target.suffix == ".md" and target.is_file():
            return url.fragment in anchors(target)
        return target.exists()

    links = LINK.findall(re.sub(r"`[^`\n]*`", "", prose(page)))
    return [link for link in links if not (url := urlsplit(link)).scheme and not resolves(url)]


@pytest.fixture
def example(tmp_path, monkeypatch):
    """The namespace of a new module, in an empty folder. JAX's settings are put back afterwards."""
    module = types.ModuleType("docs_example")  # Dataclasses look their module up by name.
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    before = dict(jax.config.values)
    jax.config.update("jax_disable_most_optimizations", True)  # Examples mostly compile.
    yield vars(module)
    for name, value in before.items():
        if jax.config.values[name] != value:
            jax.config.update(name, value)


def test_examples_are_found_in_lists_and_keep_their_line_numbers():
    text = "```sh\nls\n```\n```python\na = 1\n```\n- item\n  ```python\n  b = a\n  ```\n"
    assert blocks(text) == [
        ("sh", "\nls\n"),
        ("python", "\n" * 4 + "a = 1\n"),
        ("python", "\n" * 8 + "b = a\n"),
    ]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text(encoding="utf-8")],
    ids=lambda page: page.name,
)
def test_the_examples_of_a_page_run(page, example, tmp_path, monkeypatch):
    """In the tutorial, blocks that start with a file's name are saved, and commands run too."""
    text = page.read_text(encoding="utf-8")
    assert "```" not in prose(page), "a block is not closed"
    is_tutorial = page.stem == "tutorial"
    for language, code in blocks(text):
        if is_tutorial and (name := FILE_NAME.match(code)):
            Path(name[1]).write_text(code, encoding="utf-8")
            monkeypatch.syspath_prepend(tmp_path)
        elif is_tutorial and language == "sh":
            for command in code.strip().splitlines():
                with pytest.raises(SystemExit, match=r"^0$"):
                    main(shlex.split(command.removeprefix("jaxplan ")))
        elif language == "python":
            exec(compile(code, str(page), "exec"), example)


@pytest.mark.parametrize(
    "entry", [entry for entry in ENTRIES if ">>>" in (entry.docstring or "")], ids=lambda e: e.name
)
def test_the_examples_of_a_docstring_run(entry, example):
    example.update(jax=jax, jnp=jax.numpy, np=np, jp=jp)
    test = doctest.DocTestParser().get_doctest(entry.docstring, {}, entry.name, None, None)
    test.globs, failures = example, []
    results = doctest.DocTestRunner(verbose=False).run(test, out=failures.append)
    assert results.attempted > 0
    assert results.failed == 0, "".join(failures)


def test_every_public_name_has_a_docstring_of_its_own():
    assert [entry.name for entry in ENTRIES if not entry.docstring] == []


def test_the_api_reference_is_up_to_date():
    is_current = generate_api.PAGE.read_text(encoding="utf-8") == generate_api.render()
    assert is_current, "Run `make docs`."


def test_a_docstring_becomes_lists_and_fenced_examples():
    docstring = (
        "Add.\n\nArgs:\n    a, b: numbers,\n        such as: 1.\n    *rest: more.\n\n"
        "Example:\n    Twice:\n\n    >>> 1 + 1\n    2"
    )
    assert generate_api.markdown(docstring) == (
        "Add.\n\n**Args**\n\n- `a, b`: numbers,\n  such as: 1.\n- `*rest`: more.\n\n"
        "**Example**\n\nTwice:\n\n```pycon\n>>> 1 + 1\n2\n```"
    )


def test_the_index_links_to_every_page():
    index = ROOT / "docs" / "README.md"
    linked = {urlsplit(link).path for link in LINK.findall(prose(index))} | {index.name}
    assert {page.name for page in index.parent.glob("*.md")} <= linked


def test_missing_files_headings_and_images_are_broken_links(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "# `g.loop`, again\n[a](a.md#gloop-again) [b](b.md) [c](#gone) ![d](d.svg) `e[0](x)`\n"
        '<img src="f.png"> [g](https://example.org/g)\n```python\nh[0](x)\n```\n'
    )
    assert broken_links(page) == ["b.md", "#gone", "d.svg", "f.png"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_and_images_of_a_page_resolve(page):
    assert broken_links(page) == []
