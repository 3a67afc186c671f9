"""The random programs: what they reach, and that their model of failure tells right from wrong."""

import random
import threading
from collections import Counter

import numpy as np
import pytest

import tensact as ta
from tensact.actors.hosting.calls import ProxyAddress
from tensact.actors.hosting.hosted_actor import HostedActor
from tensact.actors.session import session_actor
from tensact.actors.session.mailbox import Mailbox
from tensact.backends.execution.executor import Executor
from tensact.sender import Sender
from tensact.tensors import ops
from tensact.tensors.failure import Failure
from tensact.testing.stress.actions import (
    action_seeds,
    elementwise,
    moving,
    recordings,
    reductions,
    send_actions,
    transformer,
)
from tensact.testing.stress.causes import CANCELLED, Cause
from tensact.testing.stress.program import Program
from tensact.testing.stress.rig import Rig, is_planted


@pytest.fixture
def rig():
    rt = ta.Runtime()
    made = Rig(rt, [rt.spawn("cpu"), rt.spawn("cpu")])
    made.add_hosts(made.devices)
    yield made
    try:
        rt.close()
    except ta.TensactError as error:
        if not is_planted(error) and "wrong cause" not in str(error):
            raise


def run(rig, seeds, tables=()):
    p = Program(rig.sessions, rig.damage, large_share=0, hosts=rig.hosts)
    for _ in send_actions(p, seeds, tables):
        pass
    for check in p.checks:
        check.future.exception(20)
    return p


def first_complaint(rig):
    verdicts = (run(rig, action_seeds(seed, faults=True)).verdict() for seed in range(300))
    return next(filter(None, verdicts), "none")


def test_every_op_in_the_table_is_reached_and_right(request, monkeypatch):
    reached, send, view = set(), Mailbox.send, Sender.view

    def noting_send(mailbox, message, *rest):
        reached.add(message.plan.op if hasattr(message, "plan") else type(message).__name__)
        return send(mailbox, message, *rest)

    def noting_view(sender, op, *rest):
        reached.add(op)
        return view(sender, op, *rest)

    monkeypatch.setattr(Mailbox, "send", noting_send)
    monkeypatch.setattr(Sender, "view", noting_view)
    rig = request.getfixturevalue("rig")  # Only now, because a session binds `view` as it opens.
    views = [ops.SLICE, *ops.VIEW_OPS.values()]
    wanted = {*ops.OPS.values(), *views, "Submit", "Call", "RunProgram"}
    for seed in range(1000):
        p = run(rig, action_seeds(seed))
        assert p.verdict() is None, "\n".join(p.lines)
        if wanted <= reached:
            break
    assert [getattr(op, "name", op) for op in wanted - reached] == []


def test_a_transformers_ops_are_checked_plainly_and_in_recordings(rig):
    programs = [run(rig, action_seeds(seed), [transformer.ACTIONS]) for seed in range(12)]
    assert [p.verdict() for p in programs] == [None] * 12
    sent = {check.label.rpartition("(v")[0] for p in programs for check in p.checks}
    for name in "linear", "attention", "rms_norm", "silu":
        assert {name, f"recorded({name})"} <= sent


def test_any_sublist_of_a_program_with_faults_is_right(rig):
    planted, rng = Counter(), random.Random(0)
    for seed in range(80):
        seeds = action_seeds(seed, faults=True)
        p = run(rig, [each for each in seeds if rng.random() < 0.6])
        assert p.verdict() is None, "\n".join(p.lines)
        planted += p.faults
    assert {"failing_op", "failing_kernel", "failing_submit"} <= set(planted)
    assert {"failing_call", "failing_stream", "bad_request"} <= set(planted)


def test_the_same_seeds_give_the_same_program(rig):
    assert run(rig, action_seeds(1)).lines == run(rig, action_seeds(1)).lines
    assert run(rig, action_seeds(1)).lines != run(rig, action_seeds(2)).lines


def test_a_stale_value_after_a_failed_update_is_caught(rig, monkeypatch):
    fail = Executor.fail

    def spare_old_values(executor, storage, failure):
        if storage.data is None:
            fail(executor, storage, failure)

    monkeypatch.setattr(Executor, "fail", spare_old_values)
    assert "has a value, but should have failed" in first_complaint(rig)


def test_an_error_that_is_not_the_first_cause_is_caught(rig, monkeypatch):
    original = session_actor.SessionActor._failure

    def forget_the_cause(actor, what, error, *origin):
        if isinstance(error, session_actor.Upstream):
            return Failure(ta.BackendError("wrong cause"))
        return original(actor, what, error, *origin)

    monkeypatch.setattr(session_actor.SessionActor, "_failure", forget_the_cause)
    assert "BackendError: wrong cause; but only" in first_complaint(rig)


def test_a_hosted_call_that_runs_twice_is_caught(rig, monkeypatch):
    call = HostedActor._call

    def repeat_writes(actor, message):
        for _ in range(1 + (message.name == "write")):
            call(actor, message)

    monkeypatch.setattr(HostedActor, "_call", repeat_writes)
    assert "the page holds" in first_complaint(rig)


def test_a_hosted_call_may_not_be_lost_while_its_device_lives(rig, monkeypatch):
    def lose(address, pending):
        lost = ta.DeviceLost(f"{address.name.partition('/')[0]} was lost")
        pending.future.fail(Failure(lost))

    monkeypatch.setattr(ProxyAddress, "admit", lose)
    assert "DeviceLost" in first_complaint(rig)


@pytest.mark.parametrize("noted", [True, False])
def test_running_out_of_memory_is_right_only_under_a_known_quota(rig, noted):
    for index in range(len(rig.sessions)):
        if noted:
            rig.replace(index, memory_limit=64)
        else:
            rig.sessions[index] = rig.devices[0].session(memory_limit=64)
    programs = [run(rig, action_seeds(seed)) for seed in range(10)]
    assert any(isinstance(c.future.exception(), ta.OutOfMemory) for p in programs for c in p.checks)
    complaints = [verdict for p in programs if (verdict := p.verdict())]
    assert bool(complaints) != noted
    assert all("no fault touched it" in complaint for complaint in complaints)


def test_a_blocking_copy_may_raise_the_end_of_a_session_in_its_past(rig):
    gone, kept = rig.sessions[:2]
    rig.damage.note(gone, Cause(ta.RuntimeStateError, gone.name))
    p = Program([kept], rig.damage)
    x, entered, release = p.upload(gone, (2,), "float64"), threading.Event(), threading.Event()
    gone.submit(lambda _: (entered.set(), release.wait(20)))
    assert entered.wait(20)
    moved = p.define("moved", x.tensor.to(kept), x.twin, x)
    with pytest.raises(TimeoutError):
        gone.close(timeout=0)
    release.set()
    p.variables.remove(x)
    p.attempt(moving.copy_and_wait, moved)
    assert gone.name in str(p.checks[-1].future.exception())
    assert p.verdict() is None


def chain_on_a_failed_operand(rig, monkeypatch, formula):
    """The quota leaves no room for a term, and is in neither operand's own past."""
    rig.replace(0, memory_limit=100, max_pending_ops=8)
    p = Program(rig.sessions[:1], rig.damage)
    release = threading.Event()
    rig.sessions[0].submit(lambda _: release.wait(20))
    revived, failed = (p.upload(rig.sessions[0], (8,), "float64") for _ in range(2))
    for x in (revived, failed):
        assert x.tensor.cancel()
        x.cell.first.planted = CANCELLED
    release.set()
    moving.copy_from_host(p, revived)
    monkeypatch.setattr(p, "partner", lambda *_, **__: failed)
    monkeypatch.setattr(p, "choose", lambda options: options[formula])
    elementwise.chain(p, revived)
    moving.snapshot(p, p.variables[-1])
    return type(p.checks[-1].future.exception(20)), p.verdict()


@pytest.mark.parametrize(("formula", "error"), [(0, ta.Cancelled), (1, ta.OutOfMemory)])
def test_only_a_term_without_the_failed_operand_runs_out_of_memory(
    rig, monkeypatch, formula, error
):
    assert chain_on_a_failed_operand(rig, monkeypatch, formula) == (error, None)


def test_a_loops_counter_may_meet_a_quota_before_its_failed_operand_is_read(rig, monkeypatch):
    rig.replace(0, memory_limit=0, max_pending_ops=8)
    p, release = Program(rig.sessions[:1], rig.damage), threading.Event()
    rig.sessions[0].submit(lambda _: release.wait(20))
    failed = p.upload(rig.sessions[0], (8,), "float64")
    assert failed.tensor.cancel()
    failed.cell.first.planted = CANCELLED
    release.set()
    monkeypatch.setattr(p, "partner", lambda *_, **__: failed)
    recordings.loop(p, failed)
    moving.snapshot(p, p.variables[-1])
    assert (type(p.checks[-1].future.exception(20)), p.verdict()) == (ta.OutOfMemory, None)


def test_a_slow_oracle_is_given_no_large_tensor(rig):
    p = Program(rig.sessions[:1], rig.damage)
    reductions.neural(p, p.upload(rig.sessions[0], (600, 512), "float32"))
    assert (p.checks[-1].future.result(20).size, p.verdict()) == (8192, None)


def test_a_quota_that_hides_the_failure_of_a_chains_operand_is_caught(rig, monkeypatch):
    def reserve_first(executor, plan, operands, target):
        if plan.destination is None:
            executor.memory.reserve(plan.op.name, target)

    monkeypatch.setattr(Executor, "reserve", reserve_first)
    error, verdict = chain_on_a_failed_operand(rig, monkeypatch, 0)
    assert error is ta.OutOfMemory
    assert "but only Cancelled is in its past" in verdict


def test_a_wrong_op_that_the_tester_never_names_is_caught(rig, monkeypatch):
    atan2 = ta.Session.atan2
    monkeypatch.setattr(ta.Session, "atan2", lambda s, y, x: atan2(s, x, y))
    assert first_complaint(rig).startswith("atan2(")


@pytest.mark.parametrize("name", ["erf", "log1p", "pow"])
def test_a_slow_elementwise_oracle_is_given_no_large_tensor(rig, monkeypatch, name):
    p = Program(rig.sessions, rig.damage)
    large = p.upload(rig.sessions[0], (600, 512), "float32")
    monkeypatch.setattr(p, "choose", lambda _: name)
    with np.errstate(all="ignore"):
        elementwise.any_op(p, large)
    assert p.checks[-1].future.result(20).size <= 10_000
    assert p.verdict() is None
