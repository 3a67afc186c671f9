"""The CUDA kernel that multiplies a few rows by a weight, which it reads as it is stored."""

import enum
from functools import cache

from tensact.backends.cuda.launch import Program, kernel_program, type_names
from tensact.backends.cuda.prelude import PACK_BYTES
from tensact.backends.cuda.prelude.products import PRODUCTS
from tensact.tensors.dtypes import NAMES, DType, working_dtype

# The outputs of one thread. They share each value that it loads from x.
OUTPUTS = 4


class Form(enum.Enum):
    """Which neighbours in the weight one load takes."""

    INPUTS = "along"
    OUTPUTS = "across"
    NONE = "strided"


_PARAMETERS = """
    Result* out, const X* x, const Weight* weight, const Bias* bias, const Scale* scale,
    Real bias_number, Real scale_number, int64 bias_stride, int64 scale_stride,
    int64 rows, int64 outputs, int64 inputs, int64 out_row, int64 out_output,
    int64 x_row, int64 x_input, int64 weight_output, int64 weight_input, int team, int gap"""

# Past the last row or output, a thread repeats that one and stores nothing.
_PACKS_OF_INPUTS = """
        for (int64 i = member; i < inputs / PACK; i += team) {
            Pack<Weight, PACK> stored[OUTPUTS];
            UNROLL for (int n = 0; n < OUTPUTS; ++n) {
                const Weight* line = weight + least(output + n, outputs - 1) * weight_output;
                stored[n] = ((const Pack<Weight, PACK>*)line)[i];
            }
            UNROLL for (int r = 0; r < ROWS; ++r) {
                const Pack<X, PACK> given = ((const Pack<X, PACK>*)x_rows[r])[i];
                UNROLL for (int k = 0; k < PACK; ++k)
                    UNROLL for (int n = 0; n < OUTPUTS; ++n)
                        add_term(totals[r].at[n], given.at[k], stored[n].at[k]);
            }
        }"""

_SINGLE_INPUTS = """
        for (int64 first = member; first < inputs; first += LOADS_IN_FLIGHT * team) {
            Pack<Weight, OUTPUTS> stored[LOADS_IN_FLIGHT];
            UNROLL for (int k = 0; k < LOADS_IN_FLIGHT; ++k) {
                const Weight* line = weight + least(first + k * team, inputs - 1) * weight_input;
                %s
            }
            UNROLL for (int k = 0; k < LOADS_IN_FLIGHT; ++k) {
                const int64 i = first + k * team;
                if (i >= inputs) break;
                UNROLL for (int r = 0; r < ROWS; ++r) {
                    const X given = x_rows[r][i * x_input];
                    UNROLL for (int n = 0; n < OUTPUTS; ++n)
                        add_term(totals[r].at[n], given, stored[k].at[n]);
                }
            }
        }"""

_SUMS = {
    Form.INPUTS: _PACKS_OF_INPUTS,
    Form.OUTPUTS: _SINGLE_INPUTS
    % "stored[k] = *(const Pack<Weight, OUTPUTS>*)(line + least(output, outputs - OUTPUTS));",
    Form.NONE: _SINGLE_INPUTS
    % """UNROLL for (int n = 0; n < OUTPUTS; ++n)
                    stored[k].at[n] = line[least(output + n, outputs - 1) * weight_output];""",
}

# A `team` of threads, which lie `gap` apart, shares the inputs of OUTPUTS outputs.
_BODY = """
    typedef Pack<Real, OUTPUTS> Totals;
    __shared__ Totals shared[BLOCK];
    const int width = BLOCK / team * OUTPUTS, member = threadIdx.x / gap %% team;
    const int slot = gap == 1 ? threadIdx.x / team : threadIdx.x %% gap;
    const int64 passes = (rows + ROWS - 1) / ROWS, jobs = (outputs + width - 1) / width * passes;
    for (int64 job = blockIdx.x; job < jobs; job += gridDim.x) {
        const int64 row = job %% passes * ROWS, output = job / passes * width + slot * OUTPUTS;
        const X* x_rows[ROWS];
        UNROLL for (int r = 0; r < ROWS; ++r) x_rows[r] = x + least(row + r, rows - 1) * x_row;
        Totals totals[ROWS] = {};%s
        UNROLL for (int r = 0; r < ROWS; ++r) {
            const Totals sums = block_total<Totals, add_each>(shared, totals[r], member, team, gap);
            UNROLL for (int n = 0; n < OUTPUTS; ++n) {
                const int64 at = output + n;
                if (member != 0 || row + r >= rows || at >= outputs) continue;
                const Real times = scale ? cast<Real>(scale[at * scale_stride]) : scale_number;
                const Real plus = bias ? cast<Real>(bias[at * bias_stride]) : bias_number;
                out[(row + r) * out_row + at * out_output] =
                    cast<Result>(add(multiply(sums.at[n], times), plus));
            }
        }
    }
"""

_ADD_TERM = """
INLINE void add_term(Real& total, X x, Weight weight) {
    total = multiply_add(factor<Real>(x), factor<Real>(weight), total);
}"""


@cache
def linear_program(
    form: Form, rows: int, result: DType, x: DType, weight: DType, bias: DType, scale: DType
) -> Program:
    """One pass over the weight serves `rows` rows. A null bias or scale means its number."""
    types = {"Result": result, "X": x, "Weight": weight, "Bias": bias, "Scale": scale}
    name = "_".join(("linear", *(NAMES[dtype] for dtype in types.values()), form.value, str(rows)))
    size = (
        f"PACK = {PACK_BYTES // weight.itemsize}" if form is Form.INPUTS else "LOADS_IN_FLIGHT = 8"
    )
    helper = (
        PRODUCTS
        + type_names(Real=working_dtype(result), **types)
        + f"constexpr int ROWS = {rows}, OUTPUTS = {OUTPUTS}, {size};"
        + _ADD_TERM
    )
    return kernel_program(name, _PARAMETERS, _BODY % _SUMS[form], helper)
