"""How a Tensor behaves among Python's and NumPy's protocols."""

import asyncio
import pickle

import numpy as np
import pytest

import tensact as ta


@pytest.mark.parametrize("convert", [bool, int, float, complex])
@pytest.mark.parametrize("value", [0.0, -2.5])
def test_one_element_converts_to_a_number(session, convert, value):
    assert convert(session.tensor(value)) == convert(value)
    with pytest.raises(ta.ShapeMismatch):
        convert(session.ones(2))


@pytest.mark.parametrize("download", [np.asarray, np.array, np.from_dlpack])
def test_arrays_are_snapshots(session, download):
    expected = np.arange(6, dtype="float32").reshape(2, 3)
    x = session.tensor(expected)
    array = download(x.T)
    x += 1
    session.sync()
    np.testing.assert_array_equal(array, expected.T, strict=True)


def test_what_cannot_be_exported_is_refused(session):
    with pytest.raises(ValueError, match="copy=False"):
        np.asarray(session.ones(1), copy=False)
    with pytest.raises(BufferError, match="copy=False"):
        np.from_dlpack(session.ones(1), copy=False)
    with pytest.raises(ta.InvalidArgument, match="handle"):
        pickle.dumps(session.ones(1))


def test_tensors_hash_by_identity_so_gather_takes_them(session):
    x, same, other = session.ones(()), session.ones(()), session.zeros(())

    async def main():
        return await asyncio.gather(x, same, other, x)

    assert len({x, same, x}) == 2
    assert asyncio.run(main()) == [1, 1, 0, 1]


def test_an_all_integer_index_is_a_copy_and_rows_are_views(session):
    x = session.zeros((2, 3))
    element, rows = x[1, 2], list(x)
    x += 1
    assert (element.item(), len(x)) == (0, 2)
    assert [row.get().tolist() for row in rows] == [[1, 1, 1]] * 2
