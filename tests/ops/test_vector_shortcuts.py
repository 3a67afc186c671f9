"""The shorter routes that the CPU takes for vectors of a solver's size."""

import itertools

import numpy as np
from op_samples import assert_same

VIEWS = [lambda v: v[:700], lambda v: v[::2], lambda v: v[::-2]]


def whole_numbers(shape, dtype, seed=0):
    """Their sums of products are exact in any order."""
    real, imag = np.random.default_rng(seed).integers(-9, 10, (2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def test_sums_of_long_vectors_and_their_views(session):
    for dtype, view in itertools.product(("float64", "complex128"), VIEWS):
        a, b = whole_numbers((1400,), dtype), whole_numbers((700,), dtype, 1)
        x, y = view(session.tensor(a)), session.tensor(b)
        assert_same(session.vdot(x, y), np.array((view(a).conj() * b).sum()))
        assert_same(session.norm_squared(x), np.array((view(a).conj() * view(a)).real.sum()))
    assert_same(
        session.norm_squared(session.broadcast_to(session.tensor(3.0), (700,))), np.array(6300.0)
    )


def test_an_alpha_of_minus_one_gives_what_multiplying_does(session):
    odd = [0.0, -0.0, 0.1, -3.0, np.inf, -np.inf, np.nan]
    for dtype, beta in itertools.product(("float32", "float64"), (1.0, -1.0, 0.0, 0.3)):
        a, b = np.array(list(itertools.product(odd, odd)) * 12, dtype).T
        y = session.axpby(-1.0, session.tensor(a), beta, session.tensor(b))
        assert_same(y, -1.0 * a + beta * b, (dtype, beta))


def test_products_of_a_matrix_and_a_vector(session):
    for dtype, view in itertools.product(("float32", "complex128", "int32"), VIEWS):
        a, b = whole_numbers((600, 700), dtype), whole_numbers((1400,), dtype, 1)
        matrix, vector = session.tensor(a), view(session.tensor(b))
        wanted = (a * view(b)).sum(axis=1, dtype=dtype)
        np.testing.assert_array_equal((matrix @ vector).get(), wanted, strict=True)
        np.testing.assert_array_equal((vector @ matrix.T).get(), wanted, strict=True)
