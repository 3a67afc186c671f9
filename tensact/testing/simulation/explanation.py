"""Turns a failing schedule into the error that `simulate` raises."""

from tensact.testing.counts import counted
from tensact.testing.simulation.scenario_run import ScenarioRun, Setup
from tensact.testing.simulation.scripts import Script, switches_in
from tensact.testing.simulation.shrinking import Attempt, shrink

# A shorter script that takes this many times the turns has found a loop, and not the same failure.
_MOST_GROWTH, _SPARE_TURNS = 10, 30_000
# Where a loop never ends, this many turns show it as well as all do.
_TURNS_OF_A_LOOP = 5000


def explained(setup: Setup, seed: int, failed: ScenarioRun) -> AssertionError:
    is_endless, turns = failed.scheduler.is_spent, failed.scheduler.turns

    def rerun(script: Script | int, explains: bool = False) -> ScenarioRun:
        if isinstance(script, int):
            run = ScenarioRun(setup, seed, variant=script + 1)
        else:
            run = ScenarioRun(setup, seed, script, explains)
        if is_endless:
            run.scheduler.max_turns = min(turns - 1, _TURNS_OF_A_LOOP)
        else:
            run.scheduler.max_turns = _MOST_GROWTH * turns + _SPARE_TURNS
        return run.run()

    def attempt(script: Script | int) -> Attempt:
        run = rerun(script)
        is_alike, noted = run.signature == failed.signature, run.strategy
        return Attempt(is_alike, noted.taken, noted.switches, noted.moments, run.scheduler.turns)

    script = failed.strategy.taken if is_endless else shrink(failed.strategy.taken, attempt)
    run = rerun(script, explains=True)
    assert run.timeline is not None
    repeats = run.signature == failed.signature
    shown = run if repeats and not is_endless else failed
    lines = [shown.findings[0].message, *(f"Fault: {each}" for each in shown.struck)]
    if not repeats:
        lines.append(
            "The same schedule did not fail again in that way, so the scenario keeps state from "
            "one run to the next, or has randomness that is not from scene.rng"
        )
    elif timeline := run.timeline.lines():
        count = 0 if is_endless else switches_in(run.strategy.taken)
        shrunk = f", shrunk to {counted(count, 'switch', 'switches')}" * bool(count)
        lines.append(f"Timeline{shrunk}:")
        lines += [f"  {line}" for line in timeline]
    lines.append(f"To replay it, call simulate with seed={seed}, schedules=1 and all else the same")
    error = AssertionError("\n".join(lines))
    error.__cause__ = shown.findings[0].error
    return error
