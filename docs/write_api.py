"""Write api.md from the docstrings. Run `python docs/write_api.py` after changing one."""

import importlib
import inspect
import re
import textwrap
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from docstring_parser.google import DEFAULT_SECTIONS, GoogleParser

from recipemgr.modifiers.base import REGISTRY

PAGE = Path(__file__).with_name("api.md")

# The public modules. The public names of each are those in its `__all__`.
MODULES = (
    "recipemgr",
    "recipemgr.modifiers",
    "recipemgr.engine",
    "recipemgr.export.runtime",
    "recipemgr.adapters.torchvision",
    "recipemgr.adapters.lightning",
    "recipemgr.adapters.transformers",
    "recipemgr.adapters.ultralytics",
    "recipemgr.sparseml",
)

INTRODUCTION = """\
# API reference

<!-- Generated from the docstrings by docs/write_api.py. -->

Every public name, by module. [Concepts](concepts.md) explains the terms. The examples are excerpts,
and the other pages of the manual have whole programs.
"""
PARSER = GoogleParser(DEFAULT_SECTIONS)


@dataclass
class Entry:
    """A public function, class, method or property."""

    name: str
    value: object

    @cached_property
    def doc(self):
        # Not inspect.getdoc, which would pass a base class's docstring off as this one's.
        return PARSER.parse(self.value.__doc__ or "")

    @property
    def is_tag(self):
        return self.value in REGISTRY.values()

    @cached_property
    def signature(self):
        """As it is called, so without `self`. None for a property, and for a tag's many fields."""
        if self.is_tag or not callable(self.value):
            return None
        if hasattr(self.value, "model_rebuild"):
            self.value.model_rebuild()  # pydantic lists the fields only once it has built the class
        signature = inspect.signature(self.value)
        parameters = [p for p in signature.parameters.values() if p.name != "self"]
        return signature.replace(parameters=parameters)

    def members(self):
        """The public methods and properties of a class, apart from a framework's hooks.

        One that only other parts of the package use says `:meta private:` in its docstring.
        """
        if not inspect.isclass(self.value) or self.is_tag:
            return
        foreign = [base for base in self.value.__mro__ if not is_ours(base)]
        for name, member in vars(self.value).items():
            is_property = isinstance(member, property | cached_property)
            hidden = name.startswith("_") or any(hasattr(base, name) for base in foreign)
            if not hidden and (is_property or inspect.isroutine(member)):
                value = member if is_property else getattr(self.value, name)
                if ":meta private:" not in (value.__doc__ or ""):
                    yield Entry(f"{self.name}.{name}", value)


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "recipemgr"


def entries(module_name):
    module = importlib.import_module(module_name)
    return [Entry(name, getattr(module, name)) for name in module.__all__ if name != "__version__"]


def inline(text):
    return " ".join(text.replace("``", "`").split())


def call(entry):
    """The signature without annotations, which name private types."""
    parameters = [p.replace(annotation=p.empty) for p in entry.signature.parameters.values()]
    line = f"{entry.name.rpartition('.')[2]}{inspect.Signature(parameters)}"
    return textwrap.fill(line, 96, subsequent_indent="    ")


def example(text):
    language = "pycon" if ">>>" in text else "yaml" if re.search(r"- !\w", text) else "text"
    text = re.sub(r" +# doctest:.*", "", text)
    return f"```{language}\n{textwrap.dedent(text).strip()}\n```"


def paragraphs(entry, heading):
    doc = entry.doc
    yield f"{heading} {entry.name}"
    if entry.signature:
        yield f"```text\n{call(entry)}\n```"
    yield (doc.description or "").strip().replace("``", "`")
    if entry.is_tag:
        yield f"Its keywords are [the tag's fields](modifiers.md#{entry.name.lower()})."
    yield "\n".join(f"- `{p.arg_name}`: {inline(p.description)}" for p in doc.params)
    for result in doc.many_returns:
        yield f"**{result.args[0].capitalize()}:** {inline(result.description)}"
    for error in doc.raises:
        yield f"**Raises** `{error.type_name}`: {inline(error.description)}"
    yield from (example(each.description) for each in doc.examples)
    for member in entry.members():
        yield from paragraphs(member, "####")


def page():
    modules = {name: entries(name) for name in MODULES}
    contents = "\n".join(f"- [{name}](#{name.replace('.', '')})" for name in modules)
    parts = [INTRODUCTION.strip(), contents]
    for name, public in modules.items():
        parts.append(f"## {name}")
        parts += [text for entry in public for text in paragraphs(entry, "###")]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
