"""Works out what a statement reads and writes, from its source and without running any code."""

import ast
import inspect
import linecache
import reprlib
import tokenize
from collections import deque
from collections.abc import Hashable
from functools import lru_cache
from types import FrameType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

UNKNOWN: Any = object()
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
CONTAINERS = (list, dict, set, deque, bytearray)
_SCOPES = (ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_Place = ast.Name | ast.Attribute | ast.Subscript


class Statement(NamedTuple):
    """A simple statement, or the head of a compound one."""

    first: int
    last: int
    reads: list[_Place]
    writes: list[_Place]
    # The objects whose methods it calls, or that it enters.
    receivers: list[_Place]
    is_with: bool = False


class _Brief(reprlib.Repr):
    """It calls no `__repr__` of the user's, and shows no address."""

    def repr1(self, x: Any, level: int) -> str:
        kind = next((x_type for x_type in (*CONTAINERS, tuple) if isinstance(x, x_type)), None)
        if type(x) in _PLAIN:
            return super().repr1(x, level)
        if kind is set and not all(type(each) in _PLAIN for each in x):
            return f"<set of {len(x)}>"
        return super().repr1(kind(x), level) if kind else f"<{type(x).__name__}>"


_brief = _Brief()
_brief.maxlevel, _brief.maxlist, _brief.maxdeque, _brief.maxset = 2, 4, 4, 4
brief = _brief.repr


def _gather(node: ast.AST, into: Statement, is_whole: bool = True) -> None:
    """`is_whole` is false for the `a.b` in `a.b.c`."""
    if isinstance(node, ast.AugAssign):
        into.reads.append(node.target)
    if isinstance(node, ast.withitem) and isinstance(node.context_expr, _Place):
        into.receivers.append(node.context_expr)
        return
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if isinstance(node.func.value, _Place):
            into.receivers.append(node.func.value)
        _gather(node.func.value, into, is_whole=False)
        children: list[ast.AST] = [*node.args, *node.keywords]
    else:
        children = list(ast.iter_child_nodes(node))
    if isinstance(node, _Place) and is_whole:
        (into.reads if isinstance(node.ctx, ast.Load) else into.writes).append(node)
    for child in children:
        if not isinstance(child, (ast.stmt, ast.ExceptHandler, ast.match_case, *_SCOPES)):
            _gather(
                child, into, not (isinstance(node, _Place) and child is getattr(node, "value", 0))
            )


def _last_line(node: ast.stmt) -> int:
    body = getattr(node, "body", None) or [case.pattern for case in getattr(node, "cases", ())]
    return max(node.lineno, body[0].lineno - 1) if body else node.end_lineno or node.lineno


@lru_cache(maxsize=64)
def _statements_in(source: str) -> dict[tuple[int, bool], Statement]:
    """By line, and by whether it is a lambda's body there."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, tokenize.TokenError):  # Such as a notebook's cell.
        return {}
    found: dict[tuple[int, bool], Statement] = {}
    for node in nodes:
        if isinstance(node, ast.Lambda):
            statement = Statement(node.body.lineno, node.end_lineno or 0, [], [], [])
            _gather(node.body, statement)
        elif isinstance(node, ast.stmt) and not isinstance(node, _SCOPES):
            is_with = isinstance(node, ast.With | ast.AsyncWith)
            statement = Statement(node.lineno, _last_line(node), [], [], [], is_with)
            _gather(node, statement)
        else:
            continue
        for line in range(statement.first, statement.last + 1):
            found.setdefault((line, isinstance(node, ast.Lambda)), statement)
    return found


class Statements:
    def __init__(self) -> None:
        self._files: dict[str, dict[tuple[int, bool], Statement]] = {}

    def at(self, frame: FrameType) -> Statement:
        path, name, line = frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno or 0
        if path not in self._files:
            self._files[path] = _statements_in("".join(linecache.getlines(path, frame.f_globals)))
        is_comprehension = name.endswith(("comp>", "genexpr>"))
        found = None if is_comprehension else self._files[path].get((line, name == "<lambda>"))
        return found or Statement(line, line, [], [], [])


def value_of(node: ast.AST, frame: FrameType) -> Any:
    """UNKNOWN where finding it would run code, such as a property's."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        names = frame.f_locals
        return names[node.id] if node.id in names else frame.f_globals.get(node.id, UNKNOWN)
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return UNKNOWN
    owner = value_of(node.value, frame)
    if isinstance(node, ast.Attribute):
        value = UNKNOWN if owner is UNKNOWN else inspect.getattr_static(owner, node.attr, UNKNOWN)
        if isinstance(value, MemberDescriptorType):
            return getattr(owner, node.attr, UNKNOWN)
        return UNKNOWN if hasattr(type(value), "__get__") else value
    key = value_of(node.slice, frame)
    if isinstance(owner, dict) and type(key) in _PLAIN:
        return dict.get(owner, key, UNKNOWN)
    if type(owner) in (list, tuple, deque) and type(key) is int and -len(owner) <= key < len(owner):
        return owner[key]
    return UNKNOWN


def location_of(node: _Place, frame: FrameType) -> Hashable | None:
    """Where its value is kept. None for a local variable, which no other thread can reach."""
    code = frame.f_code
    if isinstance(node, ast.Name):
        if node.id in code.co_freevars or node.id in code.co_cellvars:
            return code.co_filename, node.id
        return None if node.id in code.co_varnames else (id(frame.f_globals), node.id)
    owner = value_of(node.value, frame)
    if owner is UNKNOWN:
        return None
    if isinstance(node, ast.Subscript):
        return contents_of(owner)
    return id(vars(owner) if isinstance(owner, ModuleType) else owner), node.attr


def contents_of(value: object) -> Hashable:
    return id(value), id(type(value))


def is_state(value: object) -> bool:
    """Whether it is worth showing: no function, class or module."""
    return not (inspect.isroutine(value) or isinstance(value, type | ModuleType))


def is_plain(value: object) -> bool:
    return type(value) in _PLAIN or type(value) in (tuple, frozenset)


def name_for(value: object, statement: Statement, frame: FrameType) -> str | None:
    nodes = *statement.receivers, *statement.reads
    return next((ast.unparse(node) for node in nodes if value_of(node, frame) is value), None)
