"""The default selector beside both forced forms.

These ops are timed at the back end, where the selector acts: through a session, the cost of
messages would hide any wrong pick. Operands start strided, so conversions are in the time.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from harness import Figure, medians

import tensact as ta
from tensact.backends.execution.executor import Tally
from tensact.backends.execution.executors import executor_for
from tensact.backends.execution.ledger import DeviceMemory, SessionMemory
from tensact.tensors import ops
from tensact.tensors.plan import Plan, example_plan
from tensact.tensors.policy import Policy, PolicyBoard
from tensact.tensors.storage import new_storage

CALLS = 1000
SIZES = (1, 4, 16, 64, 256, 1024, 4096)
# Lists already lose by a hundredfold at this size, and 1,000 larger products would take minutes.
LARGEST_LIST_PRODUCT = 256
CASES: dict[ops.Op, Callable[..., Any]] = {
    ops.ADD: np.add,
    ops.SUM: np.sum,
    ops.VDOT: np.vdot,
    ops.GET_ELEMENT: lambda x, position: x[position],
    ops.MATMUL: np.matmul,
}
CONFIGS = {
    "default": None,
    "list": ta.TensorConfig(force_list=True),
    "strided": ta.TensorConfig(force_strided=True),
}


def _run(backend: Any, policy: Policy, tally: Tally, plan: Plan, arrays: list[Any]) -> Any:
    executor = executor_for(backend, SessionMemory(DeviceMemory("cpu")), PolicyBoard(policy), tally)
    operands = list(arrays)
    for index, spec in enumerate(plan.operands):
        if not spec.is_number:
            operands[index] = new_storage(spec)
            operands[index].data = arrays[index]
    for _ in range(CALLS):
        result = new_storage(plan.result)
        executor.run(plan, operands, result)
    return executor.snapshot(result)


def _measure(backend: Any, op: ops.Op, size: int) -> tuple[float, str]:
    """The default's time against the better forced form, and the form that it mostly picked."""
    shape = (math.isqrt(size),) * 2 if op is ops.MATMUL else (size,)
    plan = example_plan(op, shape, np.dtype(np.float64))
    rng = np.random.default_rng(size)
    arrays = [size // 2 if x.is_number else rng.random(x.shape) for x in plan.operands]
    tallies = {name: Tally() for name in CONFIGS}
    contenders = {
        name: partial(_run, backend, Policy(config), tallies[name], plan, arrays)
        for name, config in CONFIGS.items()
    }
    if op is ops.MATMUL and size > LARGEST_LIST_PRODUCT:
        del contenders["list"]
    check = partial(np.allclose, CASES[op](*arrays))
    # A first pass finds the better form; the second spends its rounds on the close contest.
    rough = medians(contenders, check, rounds=1)
    close = {name: run for name, run in contenders.items() if rough[name] < 3 * min(rough.values())}
    times = medians({"default": contenders["default"], **close}, check, rounds=41)
    best = min(times.get(name, rough.get(name, math.inf)) for name in ("list", "strided"))
    strided_picks, list_picks = tallies["default"].picks
    return times["default"] / best, "list" if list_picks > strided_picks else "strided"


def _figures(backend: Any) -> list[Figure]:
    found, forms = [], set()
    for op in CASES:
        ratios, picks = zip(*(_measure(backend, op, size) for size in SIZES), strict=True)
        forms.update(picks)
        listed = [size for size, pick in zip(SIZES, picks, strict=True) if pick == "list"]
        detail = f"lists up to {max(listed):,} elements" if listed else "always strided"
        work = f"Selector, {op.name}: time against the better forced form, at the worst size"
        found.append(Figure(work, detail, max(ratios), "≤", 1.15))
    return [
        *found,
        Figure("Selector: forms picked", ", ".join(sorted(forms)), len(forms), "≥", 2, ""),
    ]


def figures() -> Iterator[Figure]:
    yield from ta.CpuBackend(threads=1).with_backend_session(_figures)
