"""A worker may start workers, but a module that does so as it is imported cannot recur for ever."""

import pytest

MODULE = """
import os
import tensact as ta

# If the runtime fails to stop it, this does.
os.environ["LEVEL"] = str(int(os.environ.get("LEVEL", 0)) + 1)
assert int(os.environ["LEVEL"]) < 7

class Model:
    def answer(self):
        return 2

runtime = ta.Runtime()
device = runtime.spawn("cpu", placement="process", name={name!r})
{use}
"""


def program(tmp_path, name, use, then):
    (tmp_path / "service.py").write_text(MODULE.format(name=name, use=use))
    return f"import sys; sys.path.append({str(tmp_path)!r})\n{then}"


@pytest.mark.parametrize(
    ("name", "cause"), [(None, "at most 3 deep"), ("own", "cannot attach to it")]
)
def test_hosting_at_import_is_an_error_that_names_the_cause(
    python, tmp_path, monkeypatch, name, cause
):
    monkeypatch.setenv("TENSACT_RUNTIME_DIR", str(tmp_path / "devices"))
    then = "try:\n    import service\nexcept Exception as error:\n    print(error)"
    use = "model = device.host(lambda session: Model(), name='model')"
    printed = str(python(program(tmp_path, name, use, then)))
    assert cause in printed
    assert "spawn as it is imported" in printed


def test_a_module_that_only_spawns_at_import_still_works(python, tmp_path):
    then = "from service import *\nprint(device.host(lambda _: Model()).answer().result(60))"
    assert "2" in python(program(tmp_path, None, "", then))
