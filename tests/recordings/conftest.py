import pytest

import tensact as ta
from tensact.backends.fusion.settings import FusionSettings
from tensact.runtime import set_fusion


@pytest.fixture
def native(rt):
    """A CPU session on a thread, whose recordings are native from their first call."""
    set_fusion(rt, FusionSettings(eager=True))
    return rt.spawn("cpu").session()


@pytest.fixture(params=["op by op", "native"])
def either(request):
    """A CPU session on a thread, with each way of running a recording."""
    if request.param == "native":
        yield request.getfixturevalue("native")
        return
    with ta.Runtime(fusion=False) as runtime:
        yield runtime.spawn("cpu").session()
