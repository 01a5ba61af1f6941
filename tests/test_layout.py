"""Imports run one way, and the core stands without its applications."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest
from helpers import REPOSITORY

PACKAGE = REPOSITORY / "pyro_eavae"
TRAIN_ON_TENSORS = """
import sys, torch, pyro_eavae as ea
data = ea.Data(*torch.rand(60, 1, 4, 4).tensor_split(3))
ea.fit(ea.build("gamma-laplace", data, network="dense"), data, steps=2, detector=False, out="run")
ea.load("run").vae.posterior(data.test[:2])
print(*sys.modules)
"""


def import_graph(package):
    """Each module's imports of the others, wherever in the file they stand."""
    paths = {".".join(path.relative_to(package.parent).with_suffix("").parts): path for path in package.rglob("*.py")}
    graph = {}
    for module, path in paths.items():
        named = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                named |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import):
                named |= {alias.name for alias in node.names}
        graph[module] = named & paths.keys()
    return graph


def upward_imports(graph, order):
    def level(module):
        parts = module.split(".")
        return order.index(parts[1]) if len(parts) > 2 else -1

    return [(module, other) for module, others in graph.items() for other in others if level(other) > level(module)]


def test_no_file_is_in_a_circle_of_imports():
    graph = import_graph(PACKAGE)
    assert "pyro_eavae.models.base" in graph["pyro_eavae.models.eavae"]
    graphlib.TopologicalSorter(graph).prepare()


def test_packages_import_only_from_those_before_them_in_the_map():
    order = re.findall(r"^\| `(\w+)/` \|", (REPOSITORY / "docs" / "contributing.md").read_text(encoding="utf-8"), re.M)
    assert sorted(order) == sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))
    assert upward_imports(import_graph(PACKAGE), order) == []


def test_a_circle_that_typing_or_a_late_import_hides_would_be_seen(tmp_path):
    for folder, text in [
        ("low", "if TYPE_CHECKING:\n    from p.high import m"),
        ("high", "def f():\n    import p.low.m"),
    ]:
        (tmp_path / "p" / folder).mkdir(parents=True)
        (tmp_path / "p" / folder / "m.py").write_text(text)
    graph = import_graph(tmp_path / "p")
    assert upward_imports(graph, ["low", "high"]) == [("p.low.m", "p.high.m")]
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.slow
def test_the_core_imports_no_file_format_and_no_application():
    result = subprocess.run([sys.executable, "-c", TRAIN_ON_TENSORS], capture_output=True, text=True, check=True)
    unwanted = (
        r"(tifffile|imagecodecs|pydicom|matplotlib|arviz|pyro_eavae\.(outliers|restoration|report|data\.formats))\b"
    )
    assert "pyro_eavae.training.loop" in result.stdout.split()
    assert [module for module in result.stdout.split() if re.match(unwanted, module)] == []
