"""`soak`: a user's scenario on real threads and workers, under load and faults."""

from tensact.actors.core.replies import seconds as checked_seconds
from tensact.backends.interface.backend import ProvidesSessions
from tensact.tensors.arguments import at_least
from tensact.tensors.errors import InvalidArgument
from tensact.testing.stress.report import describe_fault
from tensact.testing.stress.runner import Options, Run
from tensact.testing.stress.scenario import Scenario, require_scenario

_MAX_FAULTS_SHOWN = 3


def soak(
    scenario: Scenario,
    *,
    seconds: float = 2.0,
    seed: int = 0,
    faults: bool = False,
    device: str | ProvidesSessions = "cpu",
    devices: int = 2,
    placement: str = "thread",
    load: int = 1,
    hang_seconds: float = 30.0,
) -> int:
    """Run `scenario(scene)` over and over on one Runtime, and give how many rounds finished.

    `load` threads, and as many coroutines, send random programs to the same devices meanwhile. An
    error, a hang or a leak is an AssertionError. With `faults`, devices are lost, workers freeze
    and the selector changes at random moments; the scenario may let that DeviceLost through.
    """
    __tracebackhide__ = True
    require_scenario("soak", scenario)
    options = Options(
        _duration("seconds", seconds),
        at_least("soak", "seed", seed, 0),
        at_least("soak", "load", load, 0),
        device,
        placement,
        _duration("hang_seconds", hang_seconds),
        leak_seconds=min(Options.leak_seconds, hang_seconds),
        faults=faults,
        devices=at_least("soak", "devices", devices, 1),
    )
    run = Run(options, scenario)
    summary = run.watch()
    if summary["interrupted"]:
        raise KeyboardInterrupt
    if not summary["ok"]:
        lines = [line for f in summary["faults"][:_MAX_FAULTS_SHOWN] for line in describe_fault(f)]
        if injected := summary["injected"]:
            lines.append(f"Faults: {', '.join(f'{n} {kind}' for kind, n in injected.items())}")
        lines.append(
            f"That was with seed={seed} on {placement} placement. A round's own seed repeats its "
            "`scene.rng` but not its timing, which only `simulate` can"
        )
        raise AssertionError("\n".join(lines)) from run.scenario_error
    rounds: int = summary["rounds"]
    return rounds


def _duration(name: str, value: float) -> float:
    checked = checked_seconds(f"soak: {name}", value)
    if not checked:
        raise InvalidArgument(f"soak: {name} must be a finite number above 0, not {value!r}")
    return checked
