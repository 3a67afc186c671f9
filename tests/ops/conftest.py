import numpy as np
import pytest

pytest.register_assert_rewrite("op_samples")


@pytest.fixture(autouse=True)
def _quiet_oracle():
    """NumPy's answers overflow on purpose. The setting does not reach a session's thread."""
    with np.errstate(all="ignore"):
        yield
