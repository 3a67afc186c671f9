"""Holds source code, and the double, against the names and signatures of the real CuPy."""

import ast
import inspect
import re
from dataclasses import dataclass
from inspect import Parameter

import cupy

# What these give, which their signatures do not say.
RESULTS = [
    (cupy.cuda.alloc, cupy.cuda.MemoryPointer),
    (cupy.cuda.MemoryPool.malloc, cupy.cuda.MemoryPointer),
    (cupy.cuda.get_current_stream, cupy.cuda.Stream),
    (cupy.cuda.Stream.record, cupy.cuda.Event),
    (cupy.get_default_memory_pool, cupy.cuda.MemoryPool),
    (cupy.asarray, cupy.ndarray),
    (cupy.from_dlpack, cupy.ndarray),
]


def signature(target):
    """From the line that Cython puts in the docstring, or else from Python. No `self`."""
    if isinstance(target, cupy.ufunc):
        return _parse(", ".join([*(f"x{i}" for i in range(target.nin)), "/", "out=0"]))
    name = getattr(target, "__name__", "")
    doc = (target.__doc__ or "").strip()
    if found := re.match(rf"(?:\w+\.)?(?:{name}|__init__)\((.*)\)(?: -> .*)?$", doc.split("\n")[0]):
        return _parse(found[1])
    found = inspect.signature(target)
    return found.replace(parameters=[p for p in found.parameters.values() if p.name != "self"])


def _parse(text):
    text = text.replace("\\", "")
    while (flatter := re.sub(r"\([^()]*\)|\[[^][]*\]", "0", text)) != text:
        text = flatter
    parts = []
    for part in filter(str.strip, text.split(",")):
        declared, has_default, _ = part.partition("=")
        name = declared.split(":")[0].split()[-1]  # A C type comes before the name.
        if name != "self":
            parts.append(name + ("=0" if has_default else ""))
    return inspect.signature(eval(f"lambda {', '.join(parts)}: 0"))


@dataclass
class Known:
    """A part of CuPy, or an instance of one of its classes."""

    target: object
    is_instance: bool = False


class CallCheck(ast.NodeVisitor):
    """Follows CuPy from `cupy`, `cupy()` and whatever they are assigned to in one module."""

    def __init__(self, source):
        self._names = {"cupy": Known(cupy)}
        tree = ast.parse(source)
        for _ in range(2):  # A method may use an attribute that a later one sets.
            self.problems, self.calls = set(), set()
            self.visit(tree)

    def visit_FunctionDef(self, node):
        outer = dict(self._names)
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg) and argument.arg != "cupy":
                self._names.pop(argument.arg, None)
        self.generic_visit(node)
        self._names = outer | {k: v for k, v in self._names.items() if k.startswith("self.")}

    def visit_Assign(self, node):
        for target in node.targets:
            self._assign(target, node.value)

    def visit_AnnAssign(self, node):
        if node.value:
            self._assign(node.target, node.value)

    def visit_withitem(self, node):
        self._assign(node.optional_vars or ast.Name("_"), node.context_expr)

    def visit_Attribute(self, node):
        self._resolve(node)

    def visit_Call(self, node):
        self._resolve(node)

    def _assign(self, target, value):
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=False):
                self._assign(*pair)
        elif known := self._resolve(value):
            self._names[ast.unparse(target)] = known
        elif isinstance(target, ast.Name) and target.id != "cupy":
            self._names.pop(target.id, None)

    def _resolve(self, node):
        if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in self._names:
            return self._names[ast.unparse(node)]
        if isinstance(node, ast.Attribute):
            return self._attribute(node)
        if isinstance(node, ast.Call):
            return self._call(node)
        self.generic_visit(node)
        return None

    def _attribute(self, node):
        owner = self._resolve(node.value)
        if owner is None:
            return Known(cupy) if node.attr == "cupy" else None
        if not has_member(owner.target, node.attr):
            self.problems.add(f"line {node.lineno}: CuPy has no {ast.unparse(node)}")
            return None
        member = getattr(owner.target, node.attr, None)
        return Known(member) if callable(member) or inspect.ismodule(member) else None

    def _call(self, node):
        callee = self._resolve(node.func)
        for argument in [*node.args, *(keyword.value for keyword in node.keywords)]:
            self._resolve(argument)
        if callee is None or callee.target is cupy:
            return callee
        target = callee.target.__call__ if callee.is_instance else callee.target
        self.calls.add(ast.unparse(node.func))
        args = [arg for arg in node.args if not isinstance(arg, ast.Starred)]
        keywords = {keyword.arg: 0 for keyword in node.keywords if keyword.arg}
        complete = len(args) + len(keywords) == len(node.args) + len(node.keywords)
        real = signature(target)
        try:
            (real.bind if complete else real.bind_partial)(*args, **keywords)
        except TypeError as error:
            self.problems.add(f"line {node.lineno}: {ast.unparse(node)}: {error}")
        made = target if inspect.isclass(target) else None
        made = next((result for maker, result in RESULTS if maker is target), made)
        return made and Known(made, is_instance=True)


def has_member(owner, name):
    if owner is cupy.cuda.Stream:
        return name in dir(owner.null)  # With the attributes that `__init__` sets.
    if owner is cupy.cuda.driver.CUDADriverError:
        # Making one needs the driver. It keeps its argument under the same name.
        return hasattr(owner, name) or name in signature(owner).parameters
    if owner is cupy.cuda.runtime.CUDARuntimeError:
        return hasattr(owner(1), name)
    return hasattr(owner, name)


def extras(fake, real, path="cupy"):
    """What the double offers or accepts, and the real one does not."""
    if callable(fake) and not (inspect.isclass(fake) and "__init__" not in _members(fake)):
        yield from _extra_parameters(fake, real, path)
    if callable(fake) and not inspect.isclass(fake):
        return
    for name, member in _members(fake).items():
        if name == "__getattr__" or (name.startswith("_") and not name.endswith("__")):
            continue
        if not has_member(real, name):
            yield f"{path}.{name} is not in CuPy"
        elif name.startswith("__") and name not in ("__call__", "__dlpack__"):
            continue
        elif isinstance(member, int) and member != getattr(real, name):
            yield f"{path}.{name} is {getattr(real, name)} in CuPy"
        elif isinstance(member, property) and callable(getattr(real, name)):
            yield f"{path}.{name} is a method in CuPy"
        elif callable(member) or type(member).__name__ == "SimpleNamespace":
            yield from extras(member, getattr(real, name), f"{path}.{name}")


def _members(fake):
    """But for what is mapped onto NumPy, which is checked at each call."""
    if not inspect.isclass(fake):
        return vars(fake)
    members = {}
    for cls in reversed(fake.__mro__):
        if cls.__module__.startswith("cupy_double") and cls.__name__ != "NumpyMethods":
            members |= vars(cls)
            if "__init__" in vars(cls):
                source = inspect.getsource(cls.__init__)
                members |= dict.fromkeys(re.findall(r"self\.(\w+)", source))
    bookkeeping = ("__dict__", "__weakref__", "__firstlineno__", "__static_attributes__")
    return {name: member for name, member in members.items() if name not in bookkeeping}


def _extra_parameters(fake, real, path):
    ours = [p for p in inspect.signature(fake).parameters.values() if p.name != "self"]
    theirs = signature(real)
    order = list(theirs.parameters)
    try:
        theirs.bind(*(0 for p in ours if p.default is p.empty and p.kind < p.KEYWORD_ONLY))
        theirs.bind_partial(*(0 for p in ours if p.kind < p.KEYWORD_ONLY))
    except TypeError as error:
        yield f"{path}: {error}"
    for place, parameter in enumerate(ours):
        if parameter.kind is Parameter.POSITIONAL_ONLY:
            continue
        by_position = parameter.kind is Parameter.POSITIONAL_OR_KEYWORD
        if parameter.name not in (order[place : place + 1] if by_position else order):
            yield f"{path}: CuPy has no parameter {parameter.name} in that place"
