"""Compiles one function with Numba's LLVM. Importing this module imports Numba.

Numba's own engine never frees code, and its type inference and optimiser are most of its compile
time. Generated loops are written as vector instructions and need neither, so each has an engine.
"""

import ctypes
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir
from numba.core import codegen

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p)

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

_FEATURES: str = codegen.get_host_cpu_features()
CONVERTS_FLOAT16 = "+f16c" in _FEATURES.split(",")


def _target_machine() -> Any:
    target = llvm.Target.from_triple(llvm.get_process_triple())
    # The relocation models that LLVM's JIT supports.
    reloc = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(
        llvm.get_host_cpu_name(), _FEATURES, opt=2, reloc=reloc, codemodel="jitdefault", jit=True
    )


# A target machine takes a megabyte and milliseconds to build, so one compiles every loop.
_COMPILER = _target_machine()


def new_function() -> Any:
    """An empty function from a pointer to its arguments to an int32."""
    module = ir.Module()
    module.triple, module.data_layout = _COMPILER.triple, str(_COMPILER.target_data)
    kind = ir.FunctionType(ir.IntType(32), [ir.IntType(64).as_pointer()])
    function = ir.Function(module, kind, "tensact_loop")
    function.attributes.add("nounwind")
    return function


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
        self.function = _SIGNATURE(self._engine.get_function_address(function.name))
