"""Every 8-bit and 16-bit source value, to every dtype, by each route that converts."""

import itertools

import numpy as np
import pytest
from bit_oracle import SOURCES, TARGETS, assert_converted, every_value, expected

import tensact as ta

PAIRS = list(itertools.product(SOURCES, TARGETS))


def test_the_oracle_gives_the_values_that_the_formats_define():
    def converts(source, bits, target):
        return expected(source, target)[bits]

    assert converts("float16", 0x7BFF, "float64") == 65504
    assert converts("float16", 0x7BFF, "float8_e5m2") == np.inf
    assert converts("float16", 0xFC00, "float8_e4m3fn") == -448
    assert converts("float16", 0x0001, "float64") == 2.0**-24
    assert converts("bfloat16", 0x7F80, "int64") == 2**63 - 1
    assert converts("bfloat16", 0x7FC0, "int8") == 0
    assert converts("uint16", 200, "int8") == -56
    assert [converts("uint16", n, "bfloat16") for n in (257, 259)] == [256, 260]
    with pytest.raises(AssertionError, match="differ"):  # A plain cast does not saturate.
        assert_converted(every_value("uint16").astype("float8_e4m3fn"), "uint16", "float8_e4m3fn")


@pytest.mark.parametrize("placement", ["thread"])
def test_on_each_back_end(s):
    for source in SOURCES:
        x = s.tensor(every_value(source))
        for target in TARGETS:
            y = s.zeros(x.shape, target)
            ta.copy(x, y, s)
            assert_converted(y.get(), source, target)


@pytest.mark.parametrize("placement", ["thread", "process"])  # Ray converts as a process does.
def test_loading_and_downloading(open_session):
    s = open_session()
    for source, target in PAIRS:
        values = every_value(source)
        y = s.zeros(values.shape, target)
        ta.copy_from_blob_with_conversion(ta.Blob(source, values.shape, values), y, s)
        loaded, downloaded = y.fetch(), ta.to_host(s.tensor(values), target)
        assert_converted(loaded.result(30), source, target)
        assert_converted(downloaded, source, target)


def test_in_arrays_large_enough_for_the_compiled_pass():
    for source, target in PAIRS:
        values = every_value(source)
        rows = np.tile(values, ((1 << 17) // values.size, 1))
        assert_converted(ta.to_host(rows, target), source, target)
