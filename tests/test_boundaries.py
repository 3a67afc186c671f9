"""No module reaches into another's private members, and the actors know no CUDA type."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = sorted(
    {
        path.resolve().relative_to(ROOT.resolve()).as_posix()
        for folder in ("tensact", "actors", "backends", "tensors")
        for path in (ROOT / folder).rglob("*.py")
    }
)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_own(node):
    """`self`, `cls` or `super()`, through which a class uses what it inherits."""
    return ast.unparse(node) in ("self", "cls", "super()")


def defined_in(tree):
    """The private members of this module's classes."""
    names = set()
    for cls in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for node in ast.walk(cls):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node in cls.body:
                names.add(node.name)
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                if isinstance(node, ast.Name):
                    names.add(node.id)
                elif is_own(node.value):
                    names.add(node.attr)
    return set(filter(is_private, names))


@pytest.fixture(scope="module")
def trees():
    return {path: ast.parse((ROOT / path).read_text("utf-8")) for path in SOURCES}


def test_private_members_stay_in_their_module(trees):
    own = {path: defined_in(tree) for path, tree in trees.items()}
    ours = set().union(*own.values())
    # These are other libraries' members, which share a name with one of ours.
    foreign = {
        ("backends/system/forks.py", "_lock"),
        ("tensact/testing/simulation/event_loop.py", "_callback"),
    }
    reaches = [
        f"{path}:{node.lineno} {ast.unparse(node)}"
        for path, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and node.attr in ours - own[path]
        and not is_own(node.value)
        and (path, node.attr) not in foreign
    ]
    assert reaches == []


def test_no_private_name_is_imported(trees):
    imports = [
        f"{path}: {alias.name}"
        for path, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tensact")
        for alias in node.names
        if is_private(alias.name)
    ]
    assert imports == []


def test_the_actors_import_nothing_of_cuda(trees):
    imports = [
        f"{path}: {node.module}"
        for path, tree in trees.items()
        if path.startswith("actors/")
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and "cuda" in node.module
    ]
    assert imports == []
