import ast
import re

from helpers import REPOSITORY


def test_imports_run_one_way():
    order = re.findall(r"^\| `(\w+)` \|", (REPOSITORY / "docs" / "contributing.md").read_text(encoding="utf-8"), re.M)
    package = REPOSITORY / "pyro_eavae"
    assert sorted(order) == sorted(path.parent.name for path in package.glob("*/__init__.py"))
    for path in package.glob("*/*.py"):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        imported = {module.split(".")[1] for module in modules if module.startswith("pyro_eavae.")}
        assert not imported & set(order[order.index(path.parent.name) + 1 :]), path
