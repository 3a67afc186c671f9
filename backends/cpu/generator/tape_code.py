"""Writes the function that runs a tape, and those that only tapes call, as LLVM instructions.

An instruction is a function's address, the number of its words, and then two entries for each word:
a place in the table, and a constant to add to it. The function returns 0 unless it declines.
"""

from typing import Any

from llvmlite import ir

from tensact.backends.cpu.generator.lane_flow import Carried
from tensact.backends.cpu.generator.lane_values import INT32, INT64, compare
from tensact.backends.cpu.generator.lanes import Lanes
from tensact.backends.cpu.generator.machine_code import called, loaded, new_function

MAX_WORDS = 1024


def _write_player() -> Any:
    """Its words are the first instruction, the end, the table, a flag, a count and a step.

    It plays the instructions so many times, or until the byte at the flag is zero, and each time
    finds its table a step further on. It returns 0, or else one more than the offset in words of
    the instruction that declined.
    """
    builder, word = new_function()
    words = builder.alloca(INT64, MAX_WORDS)
    start, stop, table, flag, rounds, step = (word() for _ in range(6))
    state = Carried(builder, left=rounds, table=table)

    def goes_on() -> Lanes:
        return (state["left"] > 0) & compare(loaded(flag, ir.IntType(8)), "!=", 0, "u")

    with state.repeat(goes_on):
        state["at"] = start
        with state.repeat(lambda: state["at"] < stop):
            at = state["at"]
            count = loaded(at + 8)
            with state.count(0, count) as index:
                entry = at + 16 + index * 16
                value = loaded(state["table"] + loaded(entry) * 8) + loaded(entry + 8)
                builder.store(value.value, builder.gep(words, [index.value]))
            outcome = Lanes(builder, called(loaded(at), INT32, words))
            with builder.if_then(compare(outcome, "!=", 0, "u").value):
                offset = builder.lshr((at - start + 8).value, INT64(3))
                builder.ret(builder.trunc(offset, INT32))
            state["at"] = at + 16 + count * 16
        state["left"], state["table"] = state["left"] - 1, state["table"] + step
    builder.ret(INT32(0))
    return builder.function


def _write_ufunc_caller() -> Any:
    """Calls the inner loop of one of NumPy's ufuncs.

    Its words are that loop and its data, a guard, the numbers of arrays and of lengths, and then
    the arrays, the lengths and the strides. It returns whether the double at the guard is NaN.
    """
    builder, word = new_function()
    loop, data, guard, arrays, lengths = (word() for _ in range(5))
    first = Lanes(builder, builder.ptrtoint(builder.function.args[0], INT64)) + 40
    arguments = first, first + arrays * 8, first + (arrays + lengths) * 8, data
    called(loop, ir.VoidType(), *(x.emit("inttoptr", INT64.as_pointer()).value for x in arguments))
    with builder.if_then(compare(guard, "!=", 0, "u").value):
        value = loaded(guard, ir.DoubleType()).value
        builder.ret(builder.zext(builder.fcmp_unordered("uno", value, value), INT32))
    builder.ret(INT32(0))
    return builder.function


def write_tape_function(name: str) -> Any:
    return _write_player() if name == "player" else _write_ufunc_caller()
