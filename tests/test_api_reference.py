"""The API reference is current, and every public name is documented in full."""

import doctest
import inspect
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from recipemgr.modifiers.base import REGISTRY

api = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "docs/write_api.py")))


def gaps(entry, needs_example=True):
    """What the docstrings of a name and of its members lack."""
    doc = entry.doc
    if not doc.description:
        yield f"{entry.name}: a description"
    if needs_example and not doc.examples:
        yield f"{entry.name}: an example"
    if entry.signature:
        parameters = entry.signature.parameters
        if any(param.arg_name.startswith("**") for param in doc.params):  # it covers the keywords
            parameters = [name for name, p in parameters.items() if p.kind != p.KEYWORD_ONLY]
        described = {param.arg_name.lstrip("*") for param in doc.params}
        yield from (f"{entry.name}: {name}" for name in parameters if name not in described)
        has_result = entry.signature.return_annotation not in (None, "None")
        if has_result and not inspect.isclass(entry.value) and not doc.many_returns:
            yield f"{entry.name}: its result"
    for member in entry.members():
        yield from gaps(member, needs_example=False)


@pytest.mark.parametrize("module", api.MODULES)
def test_every_public_name_has_its_arguments_result_and_an_example(module):
    assert [gap for entry in api.entries(module) for gap in gaps(entry)] == []


def test_the_examples_run_and_print_what_they_show(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner, tags = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS), set(REGISTRY)
    for module in api.MODULES:
        entries = list(api.entries(module))
        names = {"torch": torch, "nn": torch.nn, **{entry.name: entry.value for entry in entries}}
        for entry in entries:
            for example in doctest.DocTestFinder().find(entry.value, entry.name, False, names):
                runner.run(example)
                for tag in REGISTRY.keys() - tags:
                    del REGISTRY[tag]
    assert runner.tries > 50
    assert not runner.failures


def test_each_kind_of_gap_is_found():
    def scaled(tensor, factor) -> float:
        """Multiply.

        Args:
            tensor: The values.
        """

    found = list(gaps(api.Entry("scaled", scaled)))
    assert found == ["scaled: an example", "scaled: factor", "scaled: its result"]


def test_the_page_is_current():
    assert api.PAGE.read_text(encoding="utf-8") == api.page(), "run python docs/write_api.py"
