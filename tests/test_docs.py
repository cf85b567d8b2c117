"""Every Python example in the README and the manual runs."""

import re
import sys
import textwrap
import types
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^( *)```python\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def examples(text):
    """Each block, padded so that a traceback gives the page's own line numbers."""
    return [
        "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        for block in BLOCK.finditer(text)
    ]


@pytest.fixture
def restored_jax_config():
    before = dict(jax.config.values)
    yield
    for name, value in before.items():
        if jax.config.values[name] != value:
            jax.config.update(name, value)


def test_examples_are_found_in_lists_and_keep_their_line_numbers():
    text = "```sh\nls\n```\n```python\na = 1\n```\n- item\n  ```python\n  b = a\n  ```\n"
    assert examples(text) == ["\n" * 4 + "a = 1\n", "\n" * 8 + "b = a\n"]


@pytest.mark.usefixtures("restored_jax_config")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text(encoding="utf-8")],
    ids=lambda page: page.name,
)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    blocks = examples(text)
    assert len(blocks) == text.count("```python"), "a block is not closed"
    module = types.ModuleType(f"docs_{page.stem}")  # Dataclasses look their module up by name.
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    for block in blocks:
        exec(compile(block, str(page), "exec"), vars(module))
