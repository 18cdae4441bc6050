"""The examples in docstrings and docs run."""

import ast
import doctest
import importlib
import inspect
import re

import pytest
import torch

import tokenyard
from helpers import ROOT

SOURCES = sorted((ROOT / "python").rglob("*.py"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "path",
    [p for p in SOURCES if ">>>" in p.read_text()],
    ids=lambda p: f"{p.parent.name}/{p.name}",
)
def test_docstring_examples(path):
    module = importlib.import_module(
        ".".join(path.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(".__init__")
    )
    # From the source, because doctest skips a class that gives the package as its module.
    nodes = ast.walk(ast.parse(path.read_text()))
    kinds = ast.Module, ast.ClassDef, ast.FunctionDef
    text = "\n\n".join(ast.get_docstring(n) or "" for n in nodes if isinstance(n, kinds))
    names = vars(module) | {"torch": torch, "tokenyard": tokenyard}
    examples = doctest.DocTestParser().get_doctest(text, names, path.name, str(path), 0)
    result = doctest.DocTestRunner().run(examples)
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


def public_names():
    modules = [tokenyard]
    for module in modules:
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.ismodule(value):
                modules.append(value)
            elif module is not tokenyard.reference:
                yield module.__name__, name, value


def signature(name, value):
    """Without annotations, and with the default activation in short."""
    if hasattr(value, "apply") and not issubclass(value, torch.nn.Module):
        name, value = f"{name}.apply", value.apply
    found = inspect.signature(value)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    text = str(inspect.Signature(bare)).replace(repr(tokenyard.Activation()), "Activation()")
    return name + text.replace("(*args, **kwargs)", "()").replace("'", '"')


def test_the_reference_page_has_every_public_signature_and_no_other():
    """Released signatures may only grow, so a change here needs a second look."""
    listed = set()
    for section in (ROOT / "docs" / "python.md").read_text().split("\n## ")[1:]:
        module = section.split()[0]
        listed |= {(module, call) for call in re.findall(r"^\| `(.*?)` \|", section, re.MULTILINE)}
    assert listed == {(module, signature(name, value)) for module, name, value in public_names()}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_build_info_agrees_with_the_package():
    declared = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    assert tokenyard.build_info()["version"] == tokenyard.__version__ == declared[1]
