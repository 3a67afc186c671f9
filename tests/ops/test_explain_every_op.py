"""The selector can explain and price each op in the table."""

import itertools

from op_samples import refused

import tensact as ta
from tensact.backends.calibration import calibrate
from tensact.backends.lists.kernels import has_kernel
from tensact.tensors import ops


def test_every_op_is_explained_at_any_rank(rt):
    s = rt.spawn("cpu").session()
    tensors = [s.ones(shape, "float32") for shape in [(), (3,), (2, 3), (2, 1, 3), (40, 30, 2, 4)]]
    for form in ("list", "strided"):
        rt.selector.configure(ta.TensorConfig(**{f"force_{form}": True}))
        for name, x in itertools.product(ops.OPS, tensors):
            due = form if has_kernel(ops.OPS[name]) else "strided"
            assert rt.selector.explain(name, x).representation == due, (name, x.shape)
    rt.selector.configure(None)
    for name in ops.OPS:
        if ops.OPS[name].position is None:
            assert rt.selector.explain(name, tensors[-1]).representation == "strided", name


def test_an_op_that_the_dtype_lacks_is_refused_as_the_op_would_be(rt):
    x = rt.spawn("cpu").session().ones(2, "complex64")
    with refused(ta.Unsupported, "argmax", "complex64"):
        rt.selector.explain("argmax", x)


def test_calibration_fills_every_row_that_an_op_is_priced_by():
    rows = {op.priced_as for op in ops.OPS.values()} - {None, "upload"}
    measured = {row for group, row in calibrate().prices if group == "float64"}
    assert measured == rows | {"convert"}
