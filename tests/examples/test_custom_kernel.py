import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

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


def test_it_joins_a_cluster_before_it_places_a_device_there(capsys, monkeypatch):
    no_cluster = ConnectionError("found no cluster")
    ray = Mock(**{"is_initialized.return_value": False, "init.side_effect": no_cluster})
    monkeypatch.setitem(sys.modules, "ray", ray)
    assert example.main(["--size", "4", "--placement", "ray"]) == 2
    ray.init.assert_called_once_with(address="auto")
    assert "found no cluster" in capsys.readouterr().err
