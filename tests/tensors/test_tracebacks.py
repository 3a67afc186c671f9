"""A released error prints as Python printed it before, and leads to no real frame."""

import gc
import importlib
import sys
import traceback
import weakref
import zipfile

import numpy as np
import pytest

from tensact.tensors import tracebacks
from tensact.tensors.tracebacks import release_frames


def one_line():
    return [1, 2][0] + {"a": 1}["é"] + 3


def several_lines():
    return int(
        "not a number",
    )


def chained():
    try:
        one_line()
    except KeyError as error:
        raise ValueError("outer") from error


def grouped():
    raise ExceptionGroup("both", [caught(chained), caught(several_lines)])


def recursive():
    recursive()


def in_an_extension():
    np.random.default_rng(0).integers(5, 1)  # Cython adds frames that have no columns.


def without_source():
    exec(compile("\n\n1 / 0", "<made up>", "exec"))


def misspelt(weights=1):
    return weigths  # noqa: F821


def in_a_generator():
    return list(1 / x for x in (1, 0))  # noqa: C400


def caught(fail):
    try:
        fail()
    except Exception as error:
        return error
    raise AssertionError("it did not fail")


def as_the_interpreter_prints(error, capsys):
    sys.__excepthook__(type(error), error, error.__traceback__)
    return capsys.readouterr().err


@pytest.mark.parametrize(
    "fail",
    [
        one_line,
        several_lines,
        chained,
        grouped,
        recursive,
        without_source,
        misspelt,
        in_a_generator,
    ],
)
def test_it_prints_as_before(fail, capsys):
    error = caught(fail)
    before = traceback.format_exception(error), as_the_interpreter_prints(error, capsys)
    for _ in range(2):
        release_frames(error)
        after = traceback.format_exception(error), as_the_interpreter_prints(error, capsys)
        assert after == before


def test_an_extensions_frames_keep_their_places():
    def places():
        return [(e.filename, e.lineno, e.name) for e in traceback.extract_tb(error.__traceback__)]

    error = caught(in_an_extension)
    before = places()
    release_frames(error)
    assert places() == before
    assert before[-1][0].endswith(".pyx")


def test_zipped_source_is_still_shown(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("zipped_app.py", "def fail():\n    raise KeyError(6 * 7)\n")
    monkeypatch.syspath_prepend(tmp_path / "app.zip")
    error = caught(importlib.import_module("zipped_app").fail)
    del sys.modules["zipped_app"]
    release_frames(error)
    assert "raise KeyError(6 * 7)" in "".join(traceback.format_exception(error))


def test_it_holds_no_local_closure_global_or_caller():
    def outer():
        enclosed, in_globals, callers_own = (np.ones(1) for _ in range(3))
        names = {"array": in_globals}
        exec("def inner(call): call()", names)

        def fail():
            raise ValueError(enclosed.size)

        error = caught(lambda: names["inner"](fail))
        release_frames(error)
        return error, [weakref.ref(each) for each in (enclosed, in_globals, callers_own)]

    error, watched = outer()
    gc.collect()
    assert [each() for each in watched] == [None] * 3
    assert all(frame.f_back is None for frame, _ in traceback.walk_tb(error.__traceback__))


def test_pytest_can_show_it():
    error = caught(chained)
    release_frames(error)
    shown = str(pytest.ExceptionInfo.from_exception(error).getrepr(showlocals=True, funcargs=True))
    assert "def chained():" in shown
    assert '>           raise ValueError("outer") from error' in shown


def test_with_no_memory_to_rebuild_it_an_error_keeps_its_own_traceback(monkeypatch):
    def refuse(place):
        raise MemoryError

    monkeypatch.setattr(tracebacks, "_stand_in", refuse)
    error = caught(chained)
    before = traceback.format_exception(error)
    release_frames(error)
    assert traceback.format_exception(error) == before
