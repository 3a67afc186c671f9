"""Generates the one CUDA kernel that runs a `Loop`.

Each step calls the same device function as its op's native kernel, so the two round alike.
A cursor is anything that moves with the loop's index: first the arrays, named `c0`, `c1` and so on,
and then the axes whose index a step reads.
"""

from typing import NamedTuple

from tensact.backends.cuda import formulas, sources
from tensact.backends.cuda.formulas import Fold, Formula
from tensact.backends.cuda.launch import Program
from tensact.backends.cuda.prelude import PACK_BYTES
from tensact.backends.loops.expression import Apply, Index, Load, Lookup, Loop, Reduce, Scalar
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import KINDS, NAMES, DType
from tensact.tensors.errors import Unsupported


class Closing(NamedTuple):
    """How a loop's reduction is computed."""

    fold: Fold
    total: DType
    # The C++ names of the total's type and the result's.
    carried: str
    result: str


def _closing(reduction: Reduce) -> Closing:
    if reduction.op is ops.NORM_SQUARED:
        fold, total = formulas.NORM_SQUARED, dtypes.FLOAT64
    elif reduction.op in formulas.REDUCTIONS:
        fold = formulas.REDUCTIONS[reduction.op]
        total = fold.total_for(reduction.dtype)
    else:
        raise Unsupported(f"run_loop: no loop closes with {reduction.op.name}")
    return Closing(fold, total, fold.carried_as(total), NAMES[reduction.dtype])


def _formula(op: ops.Op, dtype: DType) -> Formula:
    if op is ops.ASTYPE or (op in (ops.CONJ, ops.REAL) and KINDS[dtype] != "c"):
        return formulas.COPY
    if op is ops.GELU or op not in formulas.ELEMENTWISE:  # A step does not say which GELU it is.
        raise Unsupported(f"run_loop: no loop computes {op.name}")
    return formulas.ELEMENTWISE[op]


class LoopWriter:
    """A loop's kernels take, in order: each of `cursors` and `tables`, each of `scalars`, a flag
    for each check, the reduction's result, and then what `packed` or `strided` says."""

    def __init__(self, loop: Loop) -> None:
        self._loop, steps = loop, loop.steps
        self._loaded = {step.array: step.dtype for step in steps if isinstance(step, Load)}
        self._stored = {array: steps[value].dtype for array, value in loop.stores}
        self.cursors = self._stored | self._loaded
        self.tables = {step.array: step.dtype for step in steps if isinstance(step, Lookup)}
        self.scalars = {step.slot: step.dtype for step in steps if isinstance(step, Scalar)}
        self.axes = sorted({step.axis for step in steps if isinstance(step, Index)})
        self.closing = _closing(loop.reduction) if loop.reduction else None
        # A walk has at least one operand.
        self.walkers = max(1, len(self.cursors) + len(self.axes))
        self.width = PACK_BYTES // max((x.itemsize for x in self.cursors.values()), default=8)
        self._reads = self._places(self._loaded)
        self._writes = self._places(self._stored)
        self._functions: dict[str, str] = {}
        self._values = [self._value(place) for place in range(len(steps))]

    def packed(self) -> Program:
        """The form for one axis, which loads `width` elements at a time.

        It takes the size, and whether each cursor moves: 1 for an aligned, compact array, and 0
        for a single value. A reduction has one output.
        """
        width, reads, writes = self.width, self._reads, self._writes
        same = [f"const auto same{c} = uniform(c{c}, moves{c}, 0);" for c in reads]
        before = [
            f"const auto in{c} = load_pack<{width}>(c{c}, moves{c}, same{c}, i);" for c in reads
        ]
        before += [f"Pack<{dtype}, {width}> out{c};" for c, dtype in writes.items()]
        after = [f"((Pack<{dtype}, {width}>*)c{c})[i] = out{c};" for c, dtype in writes.items()]
        whole = self._visit("in@.at[n]", "out@.at[n]", "position * moves@")
        last = self._visit("moves@ ? c@[position] : same@", "c@[position]", "position * moves@")
        body = f"""
    {" ".join(same)}
    const int64 packs = size / {width};
    for (int64 i = THREAD; i < packs; i += THREADS) {{
        {" ".join(before)}
        UNROLL for (int n = 0; n < {width}; ++n) {{
            [[maybe_unused]] const int64 position = i * {width} + n;
            {whole}
        }}
        {" ".join(after)}
    }}
    const int64 position = packs * {width} + THREAD;
    if (position < size) {last}
"""
        if self.closing:
            fold, _, carried, result = self.closing
            body = sources.whole_fold(fold, carried, result, body)
        moves = [f"int moves{c}" for c in range(self.walkers)]
        return self._program("loop_packed", ["int64 size", *moves], body)

    def strided(self, rank: int) -> Program:
        """The form for any strides.

        It takes the size and a walk of up to `rank` axes; or, with a reduction, the parameters of
        a `sources.strided_fold`.
        """
        count = self.walkers
        visit, walk = self._visit("c@[at[@]]", "c@[at[@]]", "at[@]"), f"Walk<{count}, {rank}>"
        if self.closing is None:
            body = f"""
    for (int64 i = THREAD; i < size; i += THREADS) {{
        int64 at[{count}] = {{}};
        advance(at, walk, i);
        {visit}
    }}
"""
            return self._program("loop_strided", [f"int64 size, const {walk} walk"], body)
        terms = f"""
            for (int64 position = i; position < terms; position += jump) {{
                int64 at[{count}] = {{{", ".join(f"first[{c}]" for c in range(count))}}};
                advance(at, reduced, position);
                {visit}
            }}"""
        fold, _, carried, result = self.closing
        body = sources.strided_fold(fold, carried, result, count, terms)
        return self._program("loop_strided", [sources.fold_parameters(walk)], body)

    def _places(self, arrays: dict[int, DType]) -> dict[int, str]:
        """The cursors that walk these arrays, and their types."""
        return {c: NAMES[arrays[slot]] for c, slot in enumerate(self.cursors) if slot in arrays}

    def _value(self, place: int) -> str:
        steps = self._loop.steps
        step = steps[place]
        if isinstance(step, Index):
            return f"index{step.axis}"
        if isinstance(step, Scalar):
            return f"cast<{NAMES[step.dtype]}>(number{step.slot})"
        if isinstance(step, Load):
            return f"in{list(self.cursors).index(step.array)}"
        if isinstance(step, Lookup):
            return f"table{step.array}[v{step.position}]"
        return self._applied(step, steps[step.operands[-1]].dtype)

    def _applied(self, step: Apply, dtype: DType) -> str:
        formula, types = _formula(step.op, dtype), (NAMES[dtype], NAMES[step.dtype])
        name = "_".join((formula.name, *types))
        self._functions[name] = sources.element_function(name, formula, *types)
        operands = [f"v{x}" for x in step.operands]
        if step.op is ops.WHERE:
            operands[0] = f"cast<{types[0]}>({operands[0]})"
        return f"{name}_of({', '.join(operands)})"

    def _shared(self) -> list[tuple[str, str]]:
        """The type and name of each parameter that the kernel hands on to `visit` as it is."""
        shared = [(f"const {NAMES[x]}*", f"table{slot}") for slot, x in self.tables.items()]
        shared += [(sources.number_type(NAMES[x]), f"number{n}") for n, x in self.scalars.items()]
        return shared + [("int*", "faults")] * bool(self._loop.checks)

    def _visit(self, read: str, write: str, index: str) -> str:
        """The statement that runs the steps at one index. `@` stands for a cursor's number."""
        first = len(self.cursors)
        uses = [(read, self._reads), (write, self._writes)]
        arguments = [text.replace("@", str(c)) for text, cursors in uses for c in cursors]
        arguments += [index.replace("@", str(first + at)) for at in range(len(self.axes))]
        arguments += [name for _, name in self._shared()]
        visit = f"visit({', '.join(arguments)})"
        return f"total = closing_update(total, position, {visit});" if self.closing else f"{visit};"

    def _visitor(self) -> str:
        """The device function that runs the steps at one index, and gives a reduction's term.

        Loaded elements are passed by value, so every load comes before any store.
        """
        loop, cursors = self._loop, list(self.cursors)
        parameters = [f"{dtype} in{c}" for c, dtype in self._reads.items()]
        parameters += [f"{dtype}& out{c}" for c, dtype in self._writes.items()]
        parameters += [f"int64 index{axis}" for axis in self.axes]
        parameters += map(" ".join, self._shared())
        lines = [
            f"const {NAMES[step.dtype]} v{place} = {value};"
            for place, (step, value) in enumerate(zip(loop.steps, self._values, strict=True))
        ]
        lines += [f"if (v{step}) faults[{number}] = 1;" for number, step in enumerate(loop.checks)]
        lines += [f"out{cursors.index(array)} = v{value};" for array, value in loop.stores]
        term, helpers = "void", "".join(self._functions.values())
        if loop.reduction and self.closing:
            term = NAMES[loop.steps[loop.reduction.value].dtype]
            lines.append(f"return v{loop.reduction.value};")
            fold, _, carried, _ = self.closing
            helpers += sources.update_function("closing", fold, term, carried)
        body = "".join(f"\n    {line}" for line in lines)
        return f"{helpers}\nINLINE {term} visit({', '.join(parameters)}) {{{body}\n}}"

    def _program(self, name: str, geometry: list[str], body: str) -> Program:
        parameters = [
            f"{'' if c in self._writes else 'const '}{NAMES[dtype]}* c{c}"
            for c, dtype in enumerate(self.cursors.values())
        ]
        parameters += map(" ".join, self._shared())
        parameters += ["void* out"] * bool(self.closing) + geometry
        return sources.program(name, ", ".join(parameters), body, self._visitor())
