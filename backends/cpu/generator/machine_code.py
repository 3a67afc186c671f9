"""Compiles one function with llvmlite.

The function is written as vector instructions, so no optimiser runs. Each has an engine of its own,
because an engine frees its code only as a whole.
"""

import ctypes
import itertools
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir

from tensact.backends.cpu.generator.lanes import Lanes

# Two registers of most processors, so that a long chain of steps has another to overlap with.
VECTOR_BYTES = 64

_WORD = ir.IntType(64)
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p)

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

_FEATURES: str = llvm.get_host_cpu_features().flatten()
CONVERTS_FLOAT16 = "+f16c" in _FEATURES.split(",") or platform.machine() in ("aarch64", "arm64")
SHUFFLES_BYTES = "+avx2" in _FEATURES.split(",")
# The float32 vectors of products, and how many of them can stay in registers as running totals.
# On Arm each takes two of its 32 registers.
FLOAT_LANES, FLOAT_TOTALS = (16, 16) if "+avx512bw" in _FEATURES.split(",") else (8, 8)


def _target_machine() -> Any:
    target = llvm.Target.from_triple(llvm.get_process_triple())
    # The relocation models that LLVM's JIT supports.
    reloc = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(
        llvm.get_host_cpu_name(), _FEATURES, opt=2, reloc=reloc, codemodel="jitdefault", jit=True
    )


# A target machine takes a megabyte and milliseconds to build, so one compiles every loop.
_COMPILER = _target_machine()


def new_function() -> tuple[Any, Callable[[], Lanes]]:
    """Starts a function from an array of 8-byte words to an int32.

    Gives its builder, and a function that loads the next of those words.
    """
    module = ir.Module()
    module.triple, module.data_layout = _COMPILER.triple, str(_COMPILER.target_data)
    kind = ir.FunctionType(ir.IntType(32), [ir.IntType(64).as_pointer()])
    function = ir.Function(module, kind, "tensact_loop")
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    return builder, word_reader(builder, function.args[0])


def word_reader(builder: Any, words: Any) -> Callable[[], Lanes]:
    places = itertools.count()

    def next_word() -> Lanes:
        place = builder.gep(words, [ir.IntType(64)(next(places))])
        return Lanes(builder, builder.load(place, align=1))

    return next_word


def loaded(address: Lanes, kind: Any = _WORD) -> Lanes:
    return address.emit("inttoptr", kind.as_pointer()).emit("load")


def called(address: Lanes, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return address.builder.call(address.emit("inttoptr", kind.as_pointer()).value, arguments)


class MachineCode:
    """`function` runs outside the GIL, and may be called for as long as this object lives."""

    last_use = 0  # Kept by the cache, which drops the least recently used.

    def __init__(self, function: Any) -> None:
        # LLVM keeps constants and types until their context goes.
        with (
            llvm.create_context() as context,
            llvm.parse_assembly(str(function.module), context) as module,
        ):
            module.verify()
            code = _COMPILER.emit_object(module)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(function.name)
        self.function = _SIGNATURE(self.address)
