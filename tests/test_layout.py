"""The rules of the source tree that no linter checks."""

import ast
from collections import defaultdict

from tests.nodes import ROOT

MODULES = [path for path in (ROOT / "rpcloader").rglob("*.py") if path.name != "__init__.py"]
CLASSES = [
    (f"{path.relative_to(ROOT)}", node)
    for path in MODULES
    for node in ast.parse(path.read_text()).body
    if isinstance(node, ast.ClassDef)
]


def test_no_two_classes_have_one_name():
    homes = defaultdict(list)
    for path, node in CLASSES:
        homes[node.name].append(path)
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_a_large_class_has_a_docstring():
    large = [(path, node) for path, node in CLASSES if node.end_lineno - node.lineno > 30]
    assert large
    assert [(path, node.name) for path, node in large if not ast.get_docstring(node)] == []
