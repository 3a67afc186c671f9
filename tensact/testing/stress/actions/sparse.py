"""The sparse ops, on a matrix's three arrays, so that the stress tester needs no SciPy."""

import numpy as np

from tensact.testing.stress.program import Program, Variable

_MAX_ENTRIES = 12


def sparse_matrix(p: Program, x: Variable) -> None:
    from tensact.testing.conformance.sparse_trials import csr_dense, csr_product

    if x.twin.ndim not in (1, 2) or not x.twin.size or len(x.twin) > 4096:
        return
    x, transposed, other = p.tame(x), p.rng.random() < 0.5, p.rng.randrange(1, 6)
    rows, columns = (len(x.twin), other) if transposed else (other, len(x.twin))
    count = p.rng.randrange(_MAX_ENTRIES)
    indices = np.array(p.rng.choices(range(columns), k=count), np.int32)
    indptr = np.array([0, *sorted(p.rng.choices(range(count + 1), k=rows - 1)), count], np.int32)
    data = p.upload(x.session, (count,), x.twin.dtype)
    tensor = x.session.csr_matmul(
        data.tensor, indices, indptr, x.tensor, columns=columns, transposed=transposed
    )
    due = csr_product(data.twin, indices, indptr, x.twin, columns, transposed)
    p.expect_close(f"csr_matmul({data}, ..., {x}, {transposed=})", tensor, due, data, x)
    diagonal = p.choose([None, -1, 0, 1])
    tensor = x.session.csr_to_dense(
        data.tensor, indices, indptr, columns=columns, diagonal=diagonal
    )
    due = csr_dense(data.twin, indices, indptr, columns, diagonal)
    p.expect_close(f"csr_to_dense({data}, ..., {diagonal=})", tensor, due, data)


ACTIONS = {sparse_matrix: 1}
