"""An op whose bits NumPy can give too does not wait for its generated loop."""

import threading

import ml_dtypes
import numpy as np
import pytest

from tensact.backends.cpu.generator import background, code_cache, generated

VALUES = np.random.default_rng(0).normal(0, 20, 1 << 17).astype(np.float32)


def masked(x):
    x[x < 0] = 7
    return x


def axpby(x):
    y = x * x
    return 0.3 * x + -1.7 * y if isinstance(x, np.ndarray) else x.session.axpby(0.3, x, -1.7, y)


@pytest.fixture
def waits_for_code(monkeypatch):
    """In place of the suite's own, which makes every op wait."""
    background.wait_for_compiler()
    monkeypatch.setattr(code_cache, "compiled", {})
    generated.launch_of.cache_clear()


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.astype(ml_dtypes.bfloat16),
        lambda x: np.floor(x.astype(np.float16)),
        masked,
        axpby,
    ],
    ids=["conversion", "16-bit floor", "masked write", "axpby"],
)
def test_it_gives_the_same_bits_before_and_after(local, work):
    def result():
        return work(local.tensor(VALUES)).get(timeout=10).tobytes()

    may_compile = threading.Event()
    background.compile_later(lambda: may_compile.wait(20))
    try:
        assert result() == work(VALUES.copy()).tobytes()
        assert not code_cache.compiled
    finally:
        may_compile.set()
    background.wait_for_compiler()
    assert code_cache.compiled
    assert result() == work(VALUES.copy()).tobytes()
