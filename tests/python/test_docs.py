"""The examples in docstrings and docs run."""

import doctest
import importlib
import re
from pathlib import Path

import pytest
import torch

import tokenyard

ROOT = Path(__file__).parents[2]
SOURCES = sorted((ROOT / "python").rglob("*.py"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "path", [p for p in SOURCES if ">>>" in p.read_text()], ids=lambda p: p.name
)
def test_docstring_examples(path):
    module = importlib.import_module(
        ".".join(path.relative_to(ROOT / "python").with_suffix("").parts)
    )
    result = doctest.testmod(module, extraglobs={"torch": torch, "tokenyard": tokenyard})
    assert result.attempted and not result.failed


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_page_examples(page):
    """Blocks marked `python` run in order. Those marked `py` are fragments."""
    names = {}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, str(page), "exec"), names)
    assert tokenyard in names.values()


def test_build_info_agrees_with_the_package():
    declared = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    assert tokenyard.build_info()["version"] == tokenyard.__version__ == declared[1]
