"""The CUDA C++ that every CUDA kernel of ours starts with.

Each elementwise op is one function, overloaded for the types that its rule allows. They take and
give 16-bit floats as float32: see `widen` and `cast`.
"""

from tensact.backends.cuda.prelude.access import ACCESS
from tensact.backends.cuda.prelude.bits import BITS
from tensact.backends.cuda.prelude.complex_analytic import COMPLEX_ANALYTIC
from tensact.backends.cuda.prelude.complex_arithmetic import COMPLEX_ARITHMETIC
from tensact.backends.cuda.prelude.conversion import CONVERSION
from tensact.backends.cuda.prelude.element_types import TYPES
from tensact.backends.cuda.prelude.real_analytic import REAL_ANALYTIC
from tensact.backends.cuda.prelude.real_arithmetic import REAL_ARITHMETIC
from tensact.backends.cuda.prelude.totals import TOTALS

__all__ = ["BLOCK", "PACK_BYTES", "PRELUDE"]

BLOCK = 256  # Threads in each block.
PACK_BYTES = 16  # The widest load that a thread can make.

PRELUDE = (
    f"#define BLOCK {BLOCK}\n"
    + TYPES
    + REAL_ARITHMETIC
    + CONVERSION
    + COMPLEX_ARITHMETIC
    + BITS
    + REAL_ANALYTIC
    + COMPLEX_ANALYTIC
    + ACCESS
    + TOTALS
)
