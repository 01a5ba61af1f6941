"""Write reference.md from the docstrings: python docs/make_reference.py"""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyro_eavae as ea

PAGE = Path(__file__).with_name("reference.md")
OPENING = "# Reference\n\nEvery public name, from its docstring. [The Python interface](python.md) has examples."


def reference() -> str:
    names = sorted(ea.__all__, key=str.lower)  # type: ignore[attr-defined]
    entries = (entry for name in names for entry in _entries(name, getattr(ea, name)))
    return "\n\n".join([OPENING, *entries]) + "\n"


def _entries(name: str, value: Any) -> Iterator[str]:
    yield f"## {name}"
    if inspect.isfunction(value):
        yield f"`{name}{_arguments(value)}`"
    yield inspect.getdoc(value) or ""
    members = vars(value).items() if inspect.isclass(value) else ()
    for member_name, member in members:
        is_method = inspect.isfunction(member)
        if (is_method or isinstance(member, property)) and member.__doc__ and not member_name.startswith("_"):
            yield f"**`.{member_name}{_arguments(member) if is_method else ''}`** {inspect.getdoc(member)}"


def _arguments(function: Any) -> str:
    """The signature, without `self` and the types."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", str(inspect.Signature(bare)))


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
