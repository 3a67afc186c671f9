"""The conformance suite: what it covers, whom it passes, and what its account says."""

import subprocess
import sys

import numpy as np
import pytest

import tensact as ta
from tensact.backends.cuda.backend import CudaBackend
from tensact.tensors import ops
from tensact.testing import BACKEND_CASES, ConformanceError, check_backend
from tensact.testing.conformance.samples import ALL

BITWISE = [name for name in ops.OPS if name.startswith("bitwise")]


def assert_complete(report, cases=BACKEND_CASES):
    assert (report.passed, report.lacking) == (tuple(cases), {})


class Watched(ta.BackendSession):
    """Notes the kinds of call that each op gets."""

    def __init__(self, inner):
        super().__init__(inner)
        self.kinds = {}

    def _apply(self, op, operands, attributes=(), out=None):
        kinds = self.kinds.setdefault(op.name, set())
        kinds.update(["out"] if out is not None else [])
        for x in operands:
            if isinstance(x, np.ndarray):
                holds = {
                    "view": not x.flags.c_contiguous,
                    "broadcast": x.size and 0 in x.strides,
                    "rank 0": not x.ndim,
                    "empty": not x.size,
                    "nan": x.dtype.kind == "f" and np.isnan(x).any(),
                    "integer edge": x.dtype == np.int8 and (x == -128).any(),
                }
                kinds.update(kind for kind, held in holds.items() if held)
        return self._delegate._apply(op, operands, attributes, out)


def test_every_op_meets_every_kind_of_operand_that_it_takes():
    assert set(BACKEND_CASES) == {*ops.OPS, "scope", "download", "view", "any_op"}
    with ta.CpuBackend().scope() as cpu:
        watched = Watched(cpu)
        check_backend(watched, *ops.OPS, dtypes=["float32", "int8"])
    cannot = {
        "rank 0": "diagonal embed_diagonal tril triu concat matmul softmax layer_norm gather "
        "scatter_add qr top_k conv max_pool avg_pool csr_matmul csr_to_dense rms_norm",
        "nan": " ".join(["qr", *BITWISE]),
        "empty": "get_element set_element",
        "broadcast": "set_element",
        "integer edge": "softmax layer_norm gelu vdot norm_squared axpby linear rms_norm silu",
    }
    for name in set(ops.OPS) - {"upload", "zeros", "ones", "full", "arange"}:
        kinds = {"view", "broadcast", "rank 0", "empty", "nan", "integer edge"}
        kinds -= {kind for kind, names in cannot.items() if name in names.split()}
        if "out" in (getattr(ta.BackendSession, name).__kwdefaults__ or ()):
            kinds.add("out")
        assert kinds <= watched.kinds[name], name


def test_the_cpu_and_list_back_ends_pass():
    """They share the dtypes out, because tests/ops already runs each on both."""
    for_lists = ["int64", "bfloat16", "complex64"]
    assert_complete(check_backend(ta.ListBackend(), dtypes=for_lists))
    assert_complete(check_backend(ta.CpuBackend(), dtypes=[d for d in ALL if d not in for_lists]))


def test_the_default_composites_pass():
    cases = ["softmax", "layer_norm", "gelu", "linear", "attention", "rms_norm", "silu"]
    with ta.CpuBackend().scope() as cpu:
        assert_complete(check_backend(ta.BackendSession(cpu), *cases), cases)


def test_the_cuda_back_end_passes_on_the_double(double):
    # There each op and dtype costs a run of the compiler.
    cases = [case for case in BACKEND_CASES if case not in BITWISE]
    assert_complete(check_backend(CudaBackend(), *cases, dtypes=["float32"]), cases)
    assert_complete(check_backend(CudaBackend(), *BITWISE, dtypes=["int8"]), BITWISE)


@pytest.mark.parametrize("case", BACKEND_CASES)
def test_the_cuda_back_end_passes(gpu, case):
    """A test for each case, so that all cores share the compiling of some 950 kernels."""
    assert_complete(check_backend(CudaBackend(), case), [case])


class OnlyCopies(ta.BackendSession):
    def upload(self, array, /):
        return np.array(array, order="C")

    def download(self, x, /):
        return np.array(x)


def test_a_back_end_that_provides_nothing_fails():
    for backend, failing in [
        (ta.Backend(), {"upload", "download", "any_op"}),
        (OnlyCopies(), {"any_op"}),
    ]:
        with pytest.raises(ConformanceError, match="must provide at least one op") as caught:
            check_backend(backend, dtypes=["bool"])
        assert set(caught.value.report.failed) == failing


def test_what_is_unsupported_is_lacking():
    class Negates(OnlyCopies):
        def negative(self, x, /, *, out=None):
            if x.dtype.kind != "f":
                raise ta.Unsupported(f"negative: no {x.dtype}")
            return np.negative(x, out=out)

    report = check_backend(Negates(), "any_op", "negative", "exp", dtypes=["int8", "float32"])
    assert report.passed == ("any_op", "negative")
    assert str(report).splitlines() == [
        "Negates: 2 cases passed, 0 failed, 1 lacking",
        "Lacking in part: negative",
        "  negative: no int8",
        "Lacking: exp",
    ]


def test_a_case_that_takes_none_of_the_dtypes_says_so():
    report = check_backend(ta.CpuBackend(), "softmax", dtypes=["int8"])
    assert (report.passed, report.lacking) == ((), {"softmax": ("softmax: takes none of int8",)})


def test_bad_arguments_are_refused():
    for given, keywords, named in [
        ((ta.CpuBackend,), {}, "instance"),
        (("cpu",), {}, "'cpu'"),
        ((ta.CpuBackend(), "ad"), {}, "'ad'"),
        ((ta.CpuBackend(),), {"dtypes": []}, "dtypes"),
        ((ta.CpuBackend(),), {"dtypes": "float32"}, "dtypes"),
        ((ta.CpuBackend(),), {"dtypes": ["float33"]}, "float33"),
    ]:
        with pytest.raises(ta.ValidationError, match=named):
            check_backend(*given, **keywords)


def test_it_needs_no_test_library_and_shares_no_kernel():
    script = """
import sys, tensact as ta, tensact.testing
tensact.testing.check_backend(ta.CpuBackend(), "erf", "gather", dtypes=["float32"])
assert not {"pytest", "jax", "scipy"} & set(sys.modules)
kernels = ("tensact.backends.c", "tensact.backends.lists", "tensact.tensors.conversion")
for name, module in sys.modules.items():
    if name.startswith("tensact.testing.conformance"):
        for value in vars(module).values():
            origin = getattr(value, "__module__", None) or getattr(value, "__name__", "")
            assert not origin.startswith(kernels), (name, value)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
