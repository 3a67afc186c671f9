"""Generates the one CUDA kernel that runs a `Loop`.

Single ops are loops too, so a step rounds as its op does alone. Shapes, strides and scalars are
arguments. A cursor is anything that moves with the loop's index: first the arrays, named `c0`, `c1`
and so on, and then the axes whose index a step reads.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensact.backends.cuda import formulas
from tensact.backends.cuda.formulas import Fold
from tensact.backends.cuda.launch import Program, kernel_program
from tensact.backends.cuda.prelude import PACK_BYTES
from tensact.backends.loops.expression import Index, Load, Lookup, Loop, Reduce, Scalar
from tensact.tensors.dtypes import FLOAT8S, HALVES, NAMES, DType
from tensact.tensors.errors import Unsupported
from tensact.tensors.ops import Op

# A reduction with at most this many steps is bound by memory, so it keeps several loads in flight.
_SHORT_LOOP = 8
_LOADS_IN_FLIGHT = 4


class Closing(NamedTuple):
    """How a loop's reduction is computed."""

    op: Op
    fold: Fold
    total: DType
    result: DType

    def over_totals(self) -> "LoopWriter":
        """The second pass, which combines each row of the totals that the first one left."""
        op = self.fold.over_totals or self.op
        loop = Loop((Load(0, self.total),), (), Reduce(1, op, 0, (1,), self.result))
        return writer_for(loop, f"finish_{op.name}_{NAMES[self.total]}_{NAMES[self.result]}")


def _closing(reduction: Reduce, term: DType) -> Closing:
    op = reduction.op
    if op not in formulas.FOLDS:
        raise Unsupported(f"run_loop: no loop closes with {op.name}")
    return Closing(op, formulas.FOLDS[op], formulas.total_dtype(op, term), reduction.dtype)


def _number_type(dtype: DType) -> type[np.generic]:
    """The type in which a CUDA kernel takes a scalar of `dtype`."""
    return np.float32 if NAMES[dtype] in HALVES + FLOAT8S else dtype.type


class LoopWriter:
    """A loop's kernels take, in order: the address of each array in `addressed`, each of `numbers`,
    a flag for each check, and then those of the form."""

    def __init__(self, loop: Loop, name: str = "loop") -> None:
        self.loop, self._name, steps = loop, name, loop.steps
        loaded = {step.array: step.dtype for step in steps if isinstance(step, Load)}
        stored = {array: steps[value].dtype for array, value in loop.stores}
        self.cursors = stored | loaded
        self.tables = {step.array: step.dtype for step in steps if isinstance(step, Lookup)}
        scalars = {step.slot: step.dtype for step in steps if isinstance(step, Scalar)}
        self.numbers = [(slot, _number_type(dtype)) for slot, dtype in scalars.items()]
        self.axes = sorted({step.axis for step in steps if isinstance(step, Index)})
        self.addressed, self.written = [*self.cursors, *self.tables], list(stored)
        self.closing, self._depth = None, 1
        if reduction := loop.reduction:
            self.closing = _closing(reduction, steps[reduction.value].dtype)
            self._depth = _LOADS_IN_FLIGHT if len(steps) <= _SHORT_LOOP else 1
            self.addressed.append(reduction.array)
            self.written.append(reduction.array)
        # A walk has at least one operand.
        self.walkers = max(1, len(self.cursors) + len(self.axes))
        self.width = PACK_BYTES // max((x.itemsize for x in self.cursors.values()), default=8)
        self._reads, self._writes = self._places(loaded), self._places(stored)
        self._values = [self._value(place) for place in range(len(steps))]
        self._programs: dict[int | None, Program] = {}

    def program(self, rank: int | None) -> Program:
        """The form for any strides over up to `rank` axes, or with None the packed form."""
        if rank not in self._programs:
            self._programs[rank] = self._packed() if rank is None else self._strided(rank)
        return self._programs[rank]

    def _packed(self) -> Program:
        """The form for one axis, which loads `width` elements at a time.

        It takes the size, and whether each cursor moves: 1 for an aligned, compact array, and 0
        for a single value. A reduction has one output: a grid of one block writes the result, and
        in a larger grid each block writes its own total.
        """
        width, depth, reads, writes = self.width, self._depth, self._reads, self._writes
        same = [f"const {x} same{c} = moves{c} ? {x}{{}} : *c{c};" for c, x in reads.items()]
        packs = [f"Pack<{dtype}, {width}> in{c}[{depth}];" for c, dtype in reads.items()]
        packs += [f"Pack<{dtype}, {width}> out{c};" for c, dtype in writes.items()]
        loads = [
            f"in{c}[k] = load_pack<{width}>(c{c}, moves{c} && i < packs, same{c}, i);"
            for c in reads
        ]
        stores = [f"((Pack<{dtype}, {width}>*)c{c})[i] = out{c};" for c, dtype in writes.items()]
        whole = self._visit("in@[k].at[n]", "out@.at[n]", "position * moves@")
        last = self._visit("moves@ ? c@[position] : same@", "c@[position]", "position * moves@")
        body = f"""
    {" ".join(same)}
    const int64 packs = size / {width};
    for (int64 first = THREAD; first < packs; first += {depth} * THREADS) {{
        {" ".join(packs)}
        UNROLL for (int k = 0; k < {depth}; ++k) {{
            [[maybe_unused]] const int64 i = first + k * THREADS;
            {" ".join(loads)}
        }}
        UNROLL for (int k = 0; k < {depth}; ++k) {{
            const int64 i = first + k * THREADS;
            if (i >= packs) break;
            UNROLL for (int n = 0; n < {width}; ++n) {{
                [[maybe_unused]] const int64 position = i * {width} + n;
                {whole}
            }}
            {" ".join(stores)}
        }}
    }}
    const int64 position = packs * {width} + THREAD;
    if (position < size) {last}
"""
        if self.closing:
            fold, result = self.closing.fold, NAMES[self.closing.result]
            body = f"""
    Total total = {fold.start};{body}
    total = block_total<Total, {fold.combine}>(shared, total, threadIdx.x, BLOCK, 1);
    if (threadIdx.x != 0) return;
    [[maybe_unused]] const int64 count = size;
    if (gridDim.x == 1) *({result}*)out = cast<{result}>({fold.finish});
    else ((Total*)out)[blockIdx.x] = total;
"""
        moves = [f"int moves{c}" for c in range(self.walkers)]
        return self._program("packed", ["int64 size", *moves], body)

    def _strided(self, rank: int) -> Program:
        walk = f"WALK<{self.walkers}, {rank}>"
        visit = self._visit("c@[at[@]]", "c@[at[@]]", "at[@]")
        if self.closing:
            return self._strided_fold(self.closing, walk, visit)
        body = f"""
    for (int64 i = THREAD; i < size; i += THREADS) {{
        int64 at[{self.walkers}] = {{}};
        advance(at, walk, i);
        {visit}
    }}
"""
        return self._program("strided", [f"int64 size, {walk} walk"], body)

    def _strided_fold(self, closing: Closing, walk: str, visit: str) -> Program:
        """A reduction over any axes. `reduction.share_out` gives the values of its parameters.

        A block works on `width` outputs at a time. Each is shared by a `team` of threads that lie
        `gap` apart. With `splits` above 1, that many blocks share an output, and `out` gets a total
        from each in place of the result.
        """
        fold, result, count, depth = closing.fold, NAMES[closing.result], self.walkers, self._depth
        along = ", ".join(f"first[{c}] + position * reduced.strides[{c}][0]" for c in range(count))
        unrolled = f"""
            for (; reduced.rank == 1 && i + {depth - 1} * jump < terms; i += {depth} * jump)
                UNROLL for (int k = 0; k < {depth}; ++k) {{
                    const int64 position = i + k * jump, at[] = {{{along}}};
                    {visit}
                }}"""
        body = f"""
    const int width = BLOCK / team, member = threadIdx.x / gap % team;
    const int slot = gap == 1 ? threadIdx.x / team : threadIdx.x % gap;
    const int64 jobs = (outputs + width - 1) / width * splits, jump = (int64)team * splits;
    for (int64 job = blockIdx.x; job < jobs; job += gridDim.x) {{
        const int64 output = job / splits * width + slot, split = job % splits;
        Total total = {fold.start};
        if (output < outputs) {{
            int64 first[{count}] = {{}}, i = split * team + member;
            advance(first, kept, output);{unrolled if depth > 1 else ""}
            for (int64 position = i; position < terms; position += jump) {{
                int64 at[{count}] = {{{", ".join(f"first[{c}]" for c in range(count))}}};
                advance(at, reduced, position);
                {visit}
            }}
        }}
        total = block_total<Total, {fold.combine}>(shared, total, member, team, gap);
        if (member != 0 || output >= outputs) continue;
        if (splits == 1) (({result}*)out)[output] = cast<{result}>({fold.finish});
        else ((Total*)out)[output * splits + split] = total;
    }}
"""
        counts = "int64 outputs, int64 terms, int64 count, int team, int gap, int splits"
        return self._program("strided", [counts, f"{walk} kept, {walk} reduced"], body)

    def _places(self, arrays: dict[int, DType]) -> dict[int, str]:
        """The cursors that walk these arrays, and their types."""
        return {c: NAMES[arrays[slot]] for c, slot in enumerate(self.cursors) if slot in arrays}

    def _value(self, place: int) -> str:
        step = self.loop.steps[place]
        if isinstance(step, Index):
            return f"index{step.axis}"
        if isinstance(step, Scalar):
            return f"cast<{NAMES[step.dtype]}>(number{step.slot})"
        if isinstance(step, Load):
            return f"in{list(self.cursors).index(step.array)}"
        if isinstance(step, Lookup):
            return f"table{step.array}[v{step.position}]"
        operands, dtype = [f"v{x}" for x in step.operands], self.loop.steps[step.operands[-1]].dtype
        return f"cast<{NAMES[step.dtype]}>({formulas.expression(step.op, dtype, operands)})"

    def _shared(self) -> list[tuple[str, str]]:
        """The type and name of each parameter that the kernel hands on to `visit` as it is."""
        shared = [(f"const {NAMES[x]}*", f"table{slot}") for slot, x in self.tables.items()]
        shared += [(np.dtype(kind).name, f"number{slot}") for slot, kind in self.numbers]
        return shared + [("int*", "faults")] * bool(self.loop.checks)

    def _visit(self, read: str, write: str, index: str) -> str:
        """The statement that runs the steps at one index. `@` stands for a cursor's number."""
        first = len(self.cursors)
        uses = [(read, self._reads), (write, self._writes)]
        arguments = [text.replace("@", str(c)) for text, cursors in uses for c in cursors]
        arguments += [index.replace("@", str(first + at)) for at in range(len(self.axes))]
        arguments += [name for _, name in self._shared()]
        visit = f"visit({', '.join(arguments)})"
        return f"total = {self.closing.fold.update.format(visit)};" if self.closing else f"{visit};"

    def _visitor(self) -> str:
        """The device function that runs the steps at one index, and gives a reduction's term.

        Loaded elements are passed by value, so every load comes before any store.
        """
        loop, cursors = self.loop, list(self.cursors)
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
        if loop.reduction:
            lines.append(f"return widen(v{loop.reduction.value});")
        body = "".join(f"\n    {line}" for line in lines)
        return f"\nINLINE auto visit({', '.join(parameters)}) {{{body}\n}}"

    def _program(self, form: str, geometry: list[str], body: str) -> Program:
        parameters = [
            f"{'' if c in self._writes else 'const '}{NAMES[dtype]}* c{c}"
            for c, dtype in enumerate(self.cursors.values())
        ]
        parameters += map(" ".join, self._shared())
        if self.closing:
            parameters.insert(len(self.addressed) - 1, "void* out")
            total = "Candidate" if self.closing.fold.locates else NAMES[self.closing.total]
            body = f"\n    typedef {total} Total;\n    __shared__ Total shared[BLOCK];{body}"
        name = f"{self._name}_{form}"
        return kernel_program(name, ", ".join(parameters + geometry), body, self._visitor())


writer_for = lru_cache(maxsize=1024)(LoopWriter)
