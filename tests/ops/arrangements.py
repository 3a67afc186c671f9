"""The same values under each layout that a view can have."""

import numpy as np
import pytest

# The whole matrix of dtypes and layouts runs in this process. Workers run the same kernels.
on_threads = pytest.mark.parametrize("placement", ["thread"])


def compact(s, array):
    return s.tensor(array)


def transposed(s, array):
    return s.permute_dims(s.tensor(array.T), tuple(reversed(range(array.ndim))))


def reversed_(s, array):
    return s.flip(s.tensor(np.flip(array)))


def _inside(s, array, key, shape):
    whole = np.ones(shape, array.dtype)
    whole[key] = array
    return s.tensor(whole)[key]


def spaced(s, array):
    key = (*[slice(1, None, 2)] * array.ndim, ...)
    return _inside(s, array, key, [2 * n + 1 for n in array.shape])


def framed(s, array):
    key = (*(slice(1, n + 1) for n in array.shape), ...)
    return _inside(s, array, key, [n + 2 for n in array.shape])


LAYOUTS = [compact, transposed, reversed_, spaced, framed]


def layout(turn):
    return LAYOUTS[turn % len(LAYOUTS)]


def mixed(cases, dtypes):
    """(case, dtype, turn): every case and every dtype under each `layout(turn)`."""
    for at in range(max(len(cases), len(dtypes))):
        for turn in range(len(LAYOUTS)):
            yield cases[at % len(cases)], dtypes[(at + turn) % len(dtypes)], turn
