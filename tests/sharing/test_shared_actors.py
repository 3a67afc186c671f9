"""Apps share the actors that they name, and nothing else."""

import json
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from sharing_rig import NAME, WAIT, Model, attach, frozen, has_ended, host

import tensact as ta
from tensact.cli.command import main


def test_a_named_object_lives_until_its_last_handle_closes(rt, other, journal):
    def broken(session):
        raise KeyError("no weights")

    first, second = attach(rt), attach(other)
    with pytest.raises(Exception, match="no weights"):
        first.host(broken, name="model")
    theirs = host(second, journal)
    ours = first.host(broken, name="model")
    pair = ours.pair("a"), theirs.pair("b")
    assert [each.result(WAIT) for each in pair] == [["a", "b"]] * 2
    own = [each.host(lambda s: Model(s, os.devnull)) for each in (first, second)]
    assert [each.count().result(WAIT) for each in (*own, ours, theirs)] == [1, 1, 1, 2]

    theirs.close()
    assert ours.count().result(WAIT) == 3
    assert journal.read_text().split() == ["built"]
    ours.close()
    assert journal.read_text().split() == ["built", "closed"]
    assert host(second, journal).count().result(WAIT) == 1


def test_each_app_has_its_own_selector(rt, other):
    rt.selector.configure(ta.TensorConfig(force_list=True))
    other.selector.configure(ta.TensorConfig(force_strided=True))
    sessions = [attach(each).session() for each in (rt, other)]
    for session in sessions * 2:
        (session.ones(4) + 1).sum().item()
    listed, strided = (each.stats().sessions[0] for each in (rt, other))
    assert listed.list_picks > 0 == listed.strided_picks
    assert strided.strided_picks > 0 == strided.list_picks


def test_a_record_goes_to_the_app_that_logged_it_or_else_to_the_oldest(
    rt, new_app, journal, caplog, eventually
):
    app = new_app()
    app(
        "import logging; seen = []; logging.getLogger('own').addFilter(seen.append)\n"
        f"model = host(attach(rt), {str(journal)!r})"
    )
    device = attach(rt)
    model = host(device, journal)

    def log(text):
        return lambda *_: logging.getLogger("own").warning(text)

    device.session().submit(log("session")).result(WAIT)
    model.run(log("shared")).result(WAIT)
    eventually(lambda: app("[each.msg for each in seen]") == ["shared"])
    assert caplog.messages == ["session"]
    app.kill()
    eventually(lambda: model.run(log("later")).result(WAIT) or "later" in caplog.messages)


def test_ps_lists_a_device_without_joining_it(rt, new_app, journal, folder, capsys, eventually):
    def ps(*flags):
        assert main(["ps", *flags]) == 0
        return capsys.readouterr().out

    assert "No named device" in ps()
    assert not folder.exists()
    app = new_app()
    app(f"device = attach(rt); model = host(device, {str(journal)!r}); s = device.session()")
    device = attach(rt)
    model = host(device, journal)
    model.count().result(WAIT)
    session = device.session()
    tensor = session.tensor([1.0] * 1000, dtype="float64")
    session.sync()

    (listed,) = json.loads(ps("--json"))
    facts = [listed[key] for key in ("name", "state", "pid", "device", "release")]
    assert facts == [NAME, "running", device.pid, "cpu", ta.__version__]
    assert [each["pid"] for each in listed["apps"]] == [app.pid, os.getpid()]
    assert [each["sessions"][0]["live_bytes"] for each in listed["apps"]] == [0, tensor.nbytes]
    (actor,) = listed["actors"]
    assert (actor["name"], actor["completed_calls"]) == (f"{NAME}/model", 1)
    assert f"used by {app.pid}, {os.getpid()}" in ps()

    worker = device.pid
    rt.close()
    with frozen(worker):
        assert json.loads(ps("--json")) == [{"name": NAME, "state": "not answering", "pid": worker}]
        app.kill()
        os.kill(worker, signal.SIGKILL)
    eventually(lambda: has_ended(worker) and ps("--json").strip() == "[]")
    assert os.listdir(folder) == []


def test_the_example_in_the_docs_runs(folder):
    """It is run here, and not with the other pages', because it needs a folder of its own."""
    page = (Path(__file__).parents[2] / "docs/sharing.md").read_text("utf-8")
    example = page.split("```py\n")[1].split("```")[0]
    run = subprocess.run([sys.executable, "-c", example], capture_output=True, timeout=WAIT)
    assert (run.returncode, run.stderr) == (0, b"")
    assert os.listdir(folder) == []
