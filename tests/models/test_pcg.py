import gzip

import jax
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from stripes import assert_same_bits, spoil

from perturbax import InputError, codes
from perturbax.models import pcg

CLEAN = "%%MatrixMarket matrix coordinate real symmetric\n2 2 3\n1 1 4\n2 1 -1.5\n2 2 3e0\n"


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(scope="module")
def problem():
    """101 unknowns over 6 devices, with rows of many lengths that reach into every shard."""
    rng = np.random.default_rng(0)
    factor = scipy.sparse.random_array((101, 101), density=0.04, rng=rng)
    matrix = factor @ factor.T + scipy.sparse.diags_array(rng.uniform(1e-3, 1e-2, 101))
    rhs = rng.standard_normal(101)
    with jax.enable_x64():
        return matrix, rhs, pcg.shard_system(matrix, rhs, jax.make_mesh((6,), ("hosts",)))


def test_iterates_match_scipy(problem):
    matrix, rhs, system = problem
    jacobi = scipy.sparse.diags_array(1 / matrix.diagonal())
    expected, _ = scipy.sparse.linalg.cg(matrix, rhs, rtol=0, maxiter=8, M=jacobi)
    state = pcg.iterate(system, pcg.init(system), 8)
    np.testing.assert_allclose(pcg.solution(system, state), expected, rtol=1e-8)
    residual = np.linalg.norm(rhs - matrix @ expected) / np.linalg.norm(rhs)
    assert float(pcg.relative_residual(system, state)) == pytest.approx(residual)
    assert state.step == 8


def test_a_converged_solution_stays(problem):
    matrix, rhs, system = problem
    state = pcg.iterate(system, pcg.init(system), 2500)
    assert state.rho == 0
    np.testing.assert_allclose(pcg.solution(system, state), np.linalg.solve(matrix.toarray(), rhs))


def test_the_run_continues_bit_for_bit_after_a_decode(problem):
    system = problem[2]
    saved = pcg.iterate(system, pcg.init(system), 20)
    coder = codes.weighted_checksum(6, 2, rotated=True).on_mesh(saved, "hosts")
    damaged = pcg.SolverState(*spoil(saved[:3], [1, 4]), *saved[3:])
    rebuilt = coder.decode(damaged, coder.encode(saved), [1, 4])
    assert_same_bits(pcg.iterate(system, rebuilt, 30), pcg.iterate(system, pcg.init(system), 50))


def test_a_public_matrix(data_dir):
    matrix = pcg.read_matrix(data_dir / "matrices" / "bcsstk03.mtx.gz")
    assert (matrix.shape, matrix.nnz) == ((112, 112), 640)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("1 1 4", "1 1 +.04D+02").replace("-1.5", "-15.E-1"),
        CLEAN.replace("\n2 2 3\n", "\n% A title\n\n2 2 3\n\n").replace("1 1 4", " 1\t1  4"),
        CLEAN.replace("coordinate real symmetric", "Coordinate REAL Symmetric").rstrip(),
        "%%MatrixMarket matrix array real general\n2 2\n4\n-1.5\n-1.5\n3\n",
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    (tmp_path / "ä b.mtx").write_bytes(text.encode())
    (tmp_path / "a.mtx.gz").write_bytes(gzip.compress(text.encode()))
    for path in tmp_path.iterdir():
        assert pcg.read_matrix(str(path)).toarray().tolist() == [[4, -1.5], [-1.5, 3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "starts like '%%MatrixMarket"),
        ("A title\n" + CLEAN, "starts like '%%MatrixMarket"),
        (CLEAN.replace("2 2 3e0\n", ""), "Truncated"),
        (CLEAN.replace("-1.5", "-1,5"), "line 4, '2 1 -1,5', is not one real entry"),
        (CLEAN.replace("1 1 4", "1 1 4 000"), "line 3, '1 1 4 000', is not one real entry"),
        (CLEAN.replace("real", "integer"), "line 4, '2 1 -1.5', is not one integer entry"),
        (CLEAN.replace("2 2 3\n", "2 2 4\n1 2 -1.5\n"), "lists only one triangle"),
        (CLEAN.replace("real", "pattern"), "entries are 'pattern'"),
        (CLEAN.replace("2 2 3\n", "2000000000 2000000000 3\n"), "at least one for each row"),
        (CLEAN.replace("2 2 3\n", "2 2 30000000000\n"), "at most 2,147,483,647"),
        (CLEAN.replace("symmetric", "general"), "not symmetric"),
        (CLEAN.replace("symmetric\n2 2", "general\n2 3"), r"has shape \(2, 3\)"),
        (CLEAN.replace("3e0", "-3"), "not positive on the diagonal in row 2"),
        (CLEAN.replace("-1.5", "nan"), "not a finite real number"),
    ],
)
def test_unusable_files_are_explained(tmp_path, text, message):
    (tmp_path / "a.mtx").write_text(text)
    with pytest.raises(InputError, match=rf"a\.mtx .*{message}"):
        pcg.read_matrix(tmp_path / "a.mtx")


def test_missing_and_cut_files_are_explained(tmp_path):
    with pytest.raises(InputError, match="There is no file"):
        pcg.read_matrix(tmp_path / "a.mtx.gz")
    (tmp_path / "a.mtx.gz").write_bytes(gzip.compress(CLEAN.encode())[:-20])
    with pytest.raises(InputError, match="cannot be read as a system"):
        pcg.read_matrix(tmp_path / "a.mtx.gz")


def test_the_right_hand_side_must_fit(problem):
    with pytest.raises(InputError, match=r"shape \(3,\), but must have \(101,\)"):
        pcg.shard_system(problem[0], np.ones(3), problem[2].mesh)
