"""A built-in back-end session, called with no actor in front, checks requests as one would."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensact as ta

MATRIX = np.arange(12.0).reshape(3, 4)


@pytest.fixture(params=[ta.CpuBackend, ta.ListBackend])
def direct(request):
    with request.param().scope() as session:
        yield session


@pytest.fixture
def cpu():
    with ta.CpuBackend().scope() as session:
        yield session


def test_upload_and_download_copy(direct):
    source = MATRIX.astype(">f8").T
    x = direct.upload(source)
    source[...] = 0
    direct.download(x)[...] = 0
    assert_array_equal(direct.download(x), MATRIX.T, strict=True)


def test_views_share_their_storage(direct):
    x = direct.upload(MATRIX)
    transposed = direct.permute_dims(x, (1, 0))
    row = direct.view(x, (4,), (1,), 4)
    assert direct.set_element(transposed, 1, -1) is transposed
    assert direct.axpby(1, direct.view(x, (4,), (-1,), 11), 2, row) is row
    assert_array_equal(direct.download(direct.view(row, (2,), (2,), 1)), [20, 22])
    assert_array_equal(direct.download(direct.broadcast_to(row, (2, 4))), [[9, 20, 21, 22]] * 2)
    assert_array_equal(direct.download(direct.reshape(transposed, -1))[:4], [0, 9, 8, 1])
    assert direct.download(direct.view(row, (0, 2), (1, 1), 99)).shape == (0, 2)


def test_a_view_cannot_leave_its_storage(direct):
    x = direct.upload(MATRIX)
    row = direct.view(x, (4,), (1,), 4)
    windows = [((5,), (1,), 0), ((2,), (-1,), 0), ((), (), 4), ((2, 2), (1,), 0), ((-1,), (1,), 2)]
    for window in [*windows, ((2,), (0.5,), 0)]:
        with pytest.raises(ta.InvalidArgument, match=r"^view"):
            direct.view(row, *window)
    with pytest.raises(ta.InvalidArgument, match="compact"):
        direct.view(direct.permute_dims(x, (1, 0)), (2,), (1,), 0)


def test_wrong_requests_are_refused_and_change_nothing(direct):
    x, ones = direct.upload(MATRIX), direct.ones((3, 4))
    repeated = direct.view(x, (3, 4), (0, 1), 0)
    requests = [
        (ta.ShapeMismatch, lambda: direct.add(x, direct.ones(3))),
        (ta.ShapeMismatch, lambda: direct.vdot(x, direct.ones(12))),
        (ta.ShapeMismatch, lambda: direct.reshape(x, 5)),
        (ta.DTypeMismatch, lambda: direct.add(ones, 1j, out=x)),
        (ta.DTypeMismatch, lambda: direct.axpby(1j, ones, 1, x)),
        (ta.Unsupported, lambda: direct.norm_squared(direct.arange(3))),
        (ta.InvalidArgument, lambda: direct.axpby(1, repeated, 1, x)),
        (ta.InvalidArgument, lambda: direct.axpby(1, ones, 1, repeated)),
        (ta.InvalidArgument, lambda: direct.axpby(1, ones, 1, direct.view(x, (3, 4), (1, 3), 0))),
        (ta.InvalidArgument, lambda: direct.assign(repeated, 0)),
        (ta.InvalidArgument, lambda: direct.add(1.0, 1.0, out=1.0)),
        (ta.InvalidArgument, lambda: direct.get_element(x, 12)),
        (ta.InvalidArgument, lambda: direct.set_element(x, -1, 0)),
        (ta.InvalidArgument, lambda: direct.set_element(x, 1.0, 0)),
    ]
    for error, request in requests:
        with pytest.raises(error):
            request()
    assert_array_equal(direct.download(x), MATRIX)


def test_another_back_ends_storage_is_out_of_reach(direct):
    other = ta.ListBackend() if isinstance(direct.ones(1), np.ndarray) else ta.CpuBackend()
    foreign = other.with_backend_session(lambda session: session.ones(3))
    for request in (direct.download, direct.norm_squared, lambda x: direct.view(x, (), (), 0)):
        with pytest.raises(ta.RuntimeStateError, match="cannot reach"):
            request(foreign)


def test_the_cpu_borrows_numpy_views(cpu):
    m = MATRIX.copy()
    assert cpu.vdot(m.T[::-1], m.T) == np.vdot(m.T[::-1], m.T)
    cpu.axpby(1, m[0, ::-1], 1, m[2])
    assert_array_equal(m[2], [11] * 4)
    with pytest.raises(ta.InvalidArgument, match="overlaps"):
        cpu.axpby(1, m[:, 0], 1, m[1, :3])
    for array in (m.astype(m.dtype.newbyteorder()), np.ma.masked_array(m)):
        with pytest.raises(ta.RuntimeStateError, match="upload it"):
            cpu.norm_squared(array)


def test_a_read_only_array_stays_read_only_in_every_view(cpu):
    m = MATRIX.copy()
    m.flags.writeable = False
    for destination in (m, cpu.reshape(m, -1), cpu.permute_dims(m[::-1, ::2], (1, 0))):
        with pytest.raises(ta.InvalidArgument, match="read-only"):
            cpu.assign(destination, 0)
