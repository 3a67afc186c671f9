import gzip
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.io
import scipy.sparse

SCRIPT = Path(__file__).parents[2] / "examples" / "conjugate_gradient.py"
cg = SimpleNamespace(**runpy.run_path(str(SCRIPT)))
HEADER = "%%MatrixMarket matrix coordinate real symmetric\n"
GOOD = HEADER + "2 2 3\n1 1 2\n2 1 -1\n2 2 5\n"


@pytest.mark.parametrize("dense", [cg.poisson_matrix(7).toarray(), 2 * np.eye(5), [[1e200]]])
def test_solutions_match_a_direct_solve(device, dense):
    matrix = scipy.sparse.csr_array(dense)
    sides = [*cg.right_hand_sides(matrix, 2), np.zeros(len(dense))]
    solutions, _ = cg.solve_all(device, matrix, sides, 1e-10)
    for x, b in zip(solutions, sides, strict=True):
        np.testing.assert_allclose(x, np.linalg.solve(dense, b), atol=1e-7)


def test_the_poisson_problem_is_solved(capsys, placement):
    assert cg.main(["--side", "36", "--rhs", "1", "--placement", placement]) == 0
    assert float(capsys.readouterr().out.split("residual ")[1].split()[0]) <= 1e-8


def test_non_convergence_is_an_error(capsys):
    assert cg.main(["--max-iterations", "1"]) == 1
    output = capsys.readouterr()
    assert "250,000 unknowns" in output.out
    assert "did not converge" in output.err


def test_the_preconditioner_undoes_the_scales_of_the_rows(rt):
    matrix = scipy.sparse.diags_array(np.logspace(-6, 6, 50), format="csr")
    assert cg.solve_all(rt.spawn("cpu"), matrix, [np.ones(50)])[1] == [1]


def test_a_file_of_many_rows_is_solved(tmp_path, capsys):
    scipy.io.mmwrite(tmp_path / "a.mtx", scipy.sparse.diags_array(np.arange(1.0, 30_001)))
    assert cg.main([str(tmp_path / "a.mtx"), "--rhs", "1"]) == 0
    assert "30,000 unknowns" in capsys.readouterr().out


def test_the_limit_on_iterations_holds(rt):
    # Conjugate gradients take as many iterations as the matrix has distinct eigenvalues.
    matrix = scipy.sparse.csr_array(2 * np.eye(4) - np.eye(4, k=1) - np.eye(4, k=-1))
    device, sides = rt.spawn("cpu"), [np.eye(4)[0]]
    assert cg.solve_all(device, matrix, sides, max_iterations=4)[1] == [4]
    with pytest.raises(cg.Unsolvable, match="by iteration 3;"):
        cg.solve_all(device, matrix, sides, max_iterations=3)


def test_a_solve_that_fails_is_named_by_its_own_number(rt):
    with np.errstate(invalid="ignore"), pytest.raises(cg.Unsolvable, match="right-hand side 1 "):
        cg.solve_all(rt.spawn("cpu"), cg.Matrix((2, 2)), [np.zeros(2), np.ones(2)])


@pytest.mark.parametrize("field", ["real", "integer"])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "hermitian"])
@pytest.mark.parametrize("layout", [np.array, scipy.sparse.coo_array])
def test_what_scipy_writes_is_read(tmp_path, layout, symmetry, field):
    matrix = [[9, -1, 0], [-1, 8, 2], [0, 2, 7]]
    scipy.io.mmwrite(tmp_path / "a.mtx", layout(np.array(matrix)), "é", field, symmetry=symmetry)
    (tmp_path / "a.mtx.gz").write_bytes(gzip.compress((tmp_path / "a.mtx").read_bytes()))
    for name in ("a.mtx", "a.mtx.gz"):
        assert cg.load_matrix(tmp_path / name).toarray().tolist() == matrix


def test_a_pattern_is_read_as_ones(tmp_path):
    (tmp_path / "a.mtx").write_text(HEADER.replace("real", "pattern") + "2 2 2\n1 1\n2 2\n")
    assert cg.load_matrix(tmp_path / "a.mtx").toarray().tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    "text",
    [
        GOOD,
        "\ufeff" + GOOD,
        GOOD.upper(),
        GOOD.replace(" ", "\t"),
        GOOD.replace("\n", "\r\n"),
        GOOD.replace("\n", " \n\n% a note\n  "),
        GOOD.replace("2 1 -1", "1 2 -1.0e0"),
        GOOD.replace("2 2 3\n1 1 2", "2 2 4\n1 1 1.5\n1 1 .5"),
        *(GOOD.rstrip() + end for end in ("", " ", "\r")),
    ],
)
def test_matrix_market_is_read_however_it_is_laid_out(tmp_path, text):
    (tmp_path / "a.mtx").write_bytes(text.encode())
    assert cg.load_matrix(tmp_path / "a.mtx").toarray().tolist() == [[2, -1], [-1, 5]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.npy", None, "no such file"),
        ("a.npy", "", "cannot be read"),
        ("a.mtx", "nonsense", "cannot be read"),
        *(
            ("a.mtx", GOOD.replace("1 1 2", line), f"line 3 is {line!r}")
            for line in ("1 1 4.5D+01", "1 1 4,5", "1 1 4 5", "1 1 1_0", "1 1")
        ),
        *(("a.mtx", GOOD.replace("2 1 -1", f"{i} 1 -1"), f"index {i} ") for i in (0, 3, 1.5)),
        ("a.mtx", HEADER, "sizes"),
        ("a.mtx", GOOD.removesuffix("2 2 5\n"), "truncated: it has 2 of its 3"),
        ("a.mtx", GOOD + "2 2 1\n", "line 6: there are more than the 3"),
        ("a.mtx", GOOD.replace("2 2 3", "2 2 4") + "1 2 -1\n", "its mirror"),
        ("a.mtx", GOOD.replace("symmetric", "skew-symmetric"), "not symmetric"),
        ("a.mtx", GOOD.replace("symmetric", "lower"), "'lower'"),
        ("a.mtx", GOOD.replace("real", "complex"), "must be real"),
        ("a.txt", "1", "expected a .mtx or .npy"),
        ("a.mtx", HEADER + "1e15 1e15 1\n1 1 1\n", "cannot fill a diagonal"),
        ("a.mtx", HEADER.replace("coordinate", "array") + "1e8 1e8\n1\n", "truncated"),
        ("a.mtx", GOOD.replace("2 1 -1", "nan 1 -1"), "index nan "),
        ("a.mtx", GOOD.replace("2 1 -1", "2 1 -4"), "not positive definite"),
        ("a.npy", 1.9 * np.eye(3) - 0.9, "not positive definite, as right-hand side"),
        ("a.npy", np.ones((2, 3)), "square"),
        ("a.npy", np.tri(2), "not symmetric"),
        ("a.npy", np.diag([1, np.nan]), "not finite"),
        ("a.npy", np.diag([1, -1]), "not positive definite"),
        ("a.npy", 1j * np.eye(2), "must be real"),
    ],
)
def test_a_bad_matrix_is_refused(tmp_path, capsys, name, content, message):
    path = tmp_path / name
    if isinstance(content, str):
        path.write_text(content)
    elif content is not None:
        np.save(path, content)
    assert cg.main([str(path)]) == 1
    assert message in capsys.readouterr().err
