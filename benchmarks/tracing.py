"""What statistics and tracing cost a small op, beside a session that has neither."""

import ast
import inspect
import json
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import Figure, listing, require, take_turns

import tensact as ta
from tensact.actors.session.mailbox import Mailbox
from tensact.actors.session.session_actor import SessionActor

ROUND_TRIPS = 500
CHAIN = 10_000
# All that a small op or a fetch passes through and that has a hook.
HOOKED = {Mailbox: ("_send_if_room", "_clear_from", "retire"), SessionActor: ("on_receive",)}
_RETIRE = Mailbox.retire
# The sample is never due, and the table of handlers is never swapped.
_REPLACED = {"start_due": str(1 << 29), "_handlers": "_HANDLERS"}


class _Unhook(ast.NodeTransformer):
    """Takes out the latency sample's branches, and the attributes that hooks change."""

    edits = 0

    def visit_If(self, node: ast.If) -> Any:
        if "stopwatch" not in ast.unparse(node):
            return self.generic_visit(node)
        self.edits += 1
        return None

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if node.attr not in _REPLACED:
            return self.generic_visit(node)
        self.edits += 1
        return ast.parse(_REPLACED[node.attr], mode="eval").body


def _unhooked(method: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled anew from today's source, so that the baseline differs in nothing else."""
    unhook, made = _Unhook(), dict[str, Any]()
    tree = unhook.visit(ast.parse(textwrap.dedent(inspect.getsource(method))))
    require(unhook.edits == 1, f"{method.__qualname__} had {unhook.edits} hooks, not 1")
    exec(compile(tree, method.__qualname__, "exec"), method.__globals__, made)
    return made[method.__name__]


def round_trips(x: ta.Tensor, y: ta.Tensor) -> bool:
    for _ in range(ROUND_TRIPS):
        result = (x + y).get()
    return bool((result == 2).all())


def chain(x: ta.Tensor, y: ta.Tensor) -> bool:
    for _ in range(CHAIN):
        x = x + y
    return bool((x.get() == CHAIN + 1).all())


def _seconds(work: Callable[..., bool], methods: dict[Any, Any], path: Path | None) -> float:
    """On a new session, whose classes have these methods."""
    for (owner, name), method in methods.items():
        setattr(owner, name, method)
    with ta.Runtime() as rt:
        session = rt.spawn("cpu").session()
        x, y = session.tensor(np.ones(16)), session.tensor(np.ones(16))
        for _ in range(200):  # Past the first ops, which are all timed.
            (x + y).get()
        if path is not None:
            rt.trace(path)
        start = time.perf_counter()
        is_right = work(x, y)
        seconds = time.perf_counter() - start
        is_hooked = rt.stats().sessions[0].latency is not None
    require(is_right, f"{work.__name__} gave a wrong value")
    require(is_hooked == (methods[Mailbox, "retire"] is _RETIRE), "the hooks are not as meant")
    if path is not None:
        adds = sum(e["name"] == "add" for e in json.loads(path.read_text())["traceEvents"])
        require(adds in (CHAIN, ROUND_TRIPS), f"the trace has {adds} adds")
    return seconds


def figures() -> Iterator[Figure]:
    shipped = {(owner, name): vars(owner)[name] for owner in HOOKED for name in HOOKED[owner]}
    bare = {place: _unhooked(method) for place, method in shipped.items()}
    cases = ((chain, CHAIN, "Dependent small ops"), (round_trips, ROUND_TRIPS, "Small round trips"))
    try:
        with tempfile.TemporaryDirectory() as folder:
            for work, ops, title in cases:
                no_hooks = partial(_seconds, work, bare, None)
                for state, path, rounds, target in (
                    ("off", None, 101, 1.03),
                    ("on", Path(folder, "trace.json"), 15, None),
                ):
                    samplers = {state: partial(_seconds, work, shipped, path), "no hooks": no_hooks}
                    times = take_turns(samplers, rounds)
                    what = f"{title}, tracing {state}: time against a session with no hooks"
                    ratio = times[state] / times["no hooks"]
                    yield Figure(what, listing(times, ops), ratio, "≤", target)
    finally:
        for (owner, name), method in shipped.items():
            setattr(owner, name, method)
