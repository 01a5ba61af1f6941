"""What the manual shows describes its arguments, and has an example. Every example runs."""

import doctest
import inspect
import re

import pytest
from helpers import REPOSITORY

import pyro_eavae as ea
from pyro_eavae.settings import Settings


def public_callables():
    for name in ea.__all__:
        yield name, (value := getattr(ea, name))
        for member, method in inspect.getmembers(value, inspect.isroutine) if inspect.isclass(value) else ():
            is_ours = str(getattr(method, "__module__", "")).startswith("pyro_eavae")
            if is_ours and not member.startswith("_") and not hasattr(Settings, member):
                yield f"{name}.{member}", method


def is_shown(name):
    """Whether a guide calls it. The reference lists every name, so it does not count."""
    owner, _, member = name.rpartition(".")
    caller = r"(?<!\bea)(?<!\bself)(?<!super\(\))" if owner else r"\bea"  # not a method that a subclass overrides
    return bool(re.search(rf"{caller}\.{member}\(", GUIDES))


PAGES = [REPOSITORY / "README.md", REPOSITORY / "docs" / "tutorial.md", *REPOSITORY.glob("docs/how-to/*.md")]
GUIDES = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
PUBLIC = {name: value for name, value in public_callables() if name not in ("EavaeError", "EavaeWarning")}
SHOWN = [name for name in PUBLIC if is_shown(name)]
WITH_EXAMPLES = [name for name in PUBLIC if name in SHOWN or ">>>" in (inspect.getdoc(PUBLIC[name]) or "")]


def undescribed(function):
    """The arguments that have no entry, with text beneath it, in the docstring's Parameters or Attributes."""
    sections = re.findall(
        r"^(?:Parameters|Attributes)\n-+\n(.*?)(?=^\w+\n-+$|\Z)", inspect.getdoc(function), re.M | re.S
    )
    entries = re.findall(r"^([*\w, ]+)(?: :.*)?\n +\S", "\n".join(sections), re.M)
    described = {name.strip(" *") for entry in entries for name in entry.split(",")}
    return [name for name in inspect.signature(function).parameters if name not in {"self", *described}]


@pytest.mark.parametrize("name", SHOWN)
def test_every_argument_is_described(name):
    assert undescribed(PUBLIC[name]) == []


def test_the_reference_links_each_public_name_to_its_definition():
    page = REPOSITORY / "docs" / "reference" / "api.md"
    links = dict(re.findall(r"^\| \[`(\w+)`\]\((.+?)\) \| \w", page.read_text(encoding="utf-8"), re.M))
    assert sorted(links) == sorted(ea.__all__)
    for name, file in links.items():
        assert re.search(rf"^(def|class) {name}\b", (page.parent / file).read_text(encoding="utf-8"), re.M), name


def test_the_citation_has_the_packages_version():
    assert f"\nversion: {ea.__version__}\n" in (REPOSITORY / "CITATION.cff").read_text(encoding="utf-8")


def test_a_missing_description_would_be_seen():
    def function(x, y, z):
        """Mentions y and z.

        Parameters
        ----------
        x : int
            Described.
        y : int
        """

    assert undescribed(function) == ["y", "z"]


@pytest.mark.filterwarnings("ignore::pyro_eavae.errors.EavaeWarning")  # the examples train for a few steps only
@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_runs(name):
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), {}, name, None, None)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(example)
    assert result.attempted and not result.failed
