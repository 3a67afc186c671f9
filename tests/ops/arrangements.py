"""Tensors under each of the conformance suite's layouts."""

import pytest

from tensact.testing.conformance import layouts

# The whole matrix of dtypes and layouts runs in this process. Workers run the same kernels.
on_threads = pytest.mark.parametrize("placement", ["thread"])


def _on_a_session(lay_out):
    def arrange(s, array):
        placed = lay_out(array)
        return placed.within(s.tensor(placed.whole))

    return arrange


LAYOUTS = [_on_a_session(lay_out) for lay_out in layouts.LAYOUTS]


def layout(turn):
    return LAYOUTS[turn % len(LAYOUTS)]


def mixed(cases, dtypes):
    """(case, dtype, turn): every case and every dtype under each `layout(turn)`."""
    for at in range(max(len(cases), len(dtypes))):
        for turn in range(len(LAYOUTS)):
            yield cases[at % len(cases)], dtypes[(at + turn) % len(dtypes)], turn
