"""The name and arguments of each kind of span. A label never holds a tensor."""

import string
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from tensact.actors.observing.tracks import Label, label
from tensact.actors.session.messages import (
    Call,
    ComputeSeveral,
    Fetch,
    LoadBlob,
    Produce,
    Receive,
    RunProgram,
    Send,
    Skipped,
    Submit,
)
from tensact.backends.fusion.settings import MAX_RUN_OPS
from tensact.backends.kernels.invocation import KernelCall, named_tensors
from tensact.backends.kernels.specs import trace_slice_arg
from tensact.tensors.plan import Plan
from tensact.tensors.spec import Spec


def _lettered(specs: Sequence[Spec]) -> list[str]:
    """An operand is named by its place. Numbers are left out."""
    letters = string.ascii_lowercase
    return [
        trace_slice_arg(letters[at] if at < len(letters) else f"arg{at}", spec)
        for at, spec in enumerate(specs)
        if not spec.is_number
    ]


@lru_cache(maxsize=4096)
def of_plan(plan: Plan) -> Label:
    tensors = [*_lettered(plan.inputs), *(trace_slice_arg("out", spec) for spec in plan.results)]
    return label(plan.op.name, "op", tensors=", ".join(tensors))


def of_group(group: Sequence[Any], has_run: bool) -> Label:
    """An op or a kernel, or several in one loop."""
    if len(group) == 1:
        (only,) = group
        return _of_kernel(only.call, has_run) if type(only) is Call else of_plan(only.plan)
    parts = [of_group([message], has_run) for message in group]
    listed = {
        f"op{at:02}": f"{name}({dict(arguments).get('tensors', '')})"
        for at, (name, _, arguments) in enumerate(parts)
    }
    names = [name for name, _, _ in parts]
    if len(names) > MAX_RUN_OPS:
        names[MAX_RUN_OPS:] = [f"and {len(names) - MAX_RUN_OPS} more"]
    return label(f"fused: {', '.join(names)}", "fused", **listed)


def _of_kernel(call: KernelCall, has_run: bool) -> Label:
    """A worker loads a kernel as it first runs, and only then knows its parameters' names."""
    tensors = (has_run and named_tensors(call)) or _lettered([ref.spec for ref in call.refs])
    return label(call.kernel.name, "kernel", tensors=", ".join(tensors))


def of_message(message: Any) -> tuple[Label, int | None] | None:
    """A label, with the number of any transfer; or None for what is not shown."""
    if isinstance(message, Submit):
        specs = [ref.spec for ref in message.tensors]
        if isinstance(message, Produce):
            return _on(message.name, "op", *specs), None
        return _on(f"submit: {message.name}", "submit", *specs), None
    if isinstance(message, RunProgram):
        specs = list(message.program.specs[: message.program.inputs])
        return _on(f"recording: {message.name}", "recording", *specs), None
    if isinstance(message, ComputeSeveral):
        return of_plan(message.plan), None
    if isinstance(message, Fetch):
        kind = "fetch" if message.transfer is None else "send"
        return _on(kind, kind, message.source.spec), message.transfer
    if isinstance(message, Send):
        return _on("send", "send", message.source.spec), message.transfer.number
    if isinstance(message, Receive):
        return _on("receive", "receive", message.target.spec), message.transfer.number
    if isinstance(message, Skipped) and message.transfer is not None:
        return _on("receive", "receive", message.storages[0].spec), message.transfer
    if isinstance(message, LoadBlob):
        return _on("copy_from_blob", "op", message.destination.spec), None
    return None


@lru_cache(maxsize=1024)
def _on(name: str, category: str, *specs: Spec) -> Label:
    return label(name, category, tensors=", ".join(_lettered(specs)))
