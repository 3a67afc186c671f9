import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tensact as ta

SCRIPT = Path(__file__).parents[2] / "examples" / "custom_kernel.py"
example = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def test_both_kernels_agree_with_numpy(capsys):
    assert example.main(["--size", "260", "--steps", "3"]) == 0
    assert capsys.readouterr().out.count("the results agree") == 2


def test_a_sine_mode_decays_at_its_known_rate(rt):
    wave = np.sin(np.linspace(0, np.pi, 17))
    decay = 1 - 8 * example.RATE * np.sin(np.pi / 32) ** 2
    result = example.diffuse(rt.spawn("cpu").session(), np.outer(wave, wave), 10)
    np.testing.assert_allclose(result, np.outer(wave, wave) * decay**10, atol=1e-12)


def test_an_odd_width_is_refused(rt):
    s = rt.spawn("cpu").session()
    with pytest.raises(ta.ShapeMismatch, match=r"'swiglu'.*even width"):
        s.call(example.swiglu, s.ones((2, 3)), s.ones(3))
