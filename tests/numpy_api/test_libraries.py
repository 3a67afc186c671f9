"""SciPy and scikit-learn take Tensors, and leave their results on the session."""

import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import special


def test_with_array_api_dispatch_on():
    pytest.importorskip("sklearn")
    script = Path(__file__).with_name("scipy_and_sklearn.py")
    environment = os.environ | {"SCIPY_ARRAY_API": "1"}
    command = [sys.executable, script, "thread", "process"]
    printed = subprocess.check_output(command, env=environment, text=True, timeout=120)
    assert printed.splitlines() == ["thread 30", "process 30"]


def test_special_functions_need_no_dispatch(session):
    values = special.gammaln(session.tensor([0.5, 3.0, 40.0]))
    assert values.session is session
    np.testing.assert_allclose(values.get(), [math.lgamma(x) for x in (0.5, 3, 40)])
