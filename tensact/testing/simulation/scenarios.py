"""`simulate`: a user's scenario, under many schedules."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from random import Random

from tensact.actors.core.scheduling import scheduling
from tensact.backends.fusion.settings import FusionSettings
from tensact.backends.interface.backend import ProvidesSessions
from tensact.device import Device, slot_of
from tensact.runtime import Runtime, set_fusion, supervisor_of
from tensact.tensors.arguments import at_least
from tensact.tensors.errors import (
    DeviceLost,
    InvalidArgument,
    RuntimeStateError,
    TensactError,
    Unsupported,
)
from tensact.tensors.failure import Failure
from tensact.testing.simulation.schedule import (
    Finding,
    Outcome,
    held_memory,
    require_device,
    run_schedule,
    settle,
    spawn_devices,
)
from tensact.testing.simulation.scheduler import Scheduler, digest_of
from tensact.testing.simulation.watchdog import Watchdog
from tensact.testing.stress.faults import CONFIGS
from tensact.testing.stress.rig import expect_losses
from tensact.testing.stress.scenario import Scenario, Scene, play, require_scenario

_PLANTED = "the simulation planted this fault"


def simulate(
    scenario: Scenario,
    *,
    schedules: int = 100,
    seed: int = 0,
    faults: bool = False,
    device: str | ProvidesSessions = "cpu",
    devices: int = 2,
) -> str:
    """Run `scenario(scene)` on a new Runtime in each of `schedules` orders, on one thread.

    The first that raises, hangs or leaks is an AssertionError, with the seed that replays it.
    With `faults`, devices are lost and the selector changes at random moments; the scenario may
    let that DeviceLost through. Gives a digest of the schedules, which the same seed repeats.
    """
    require_scenario("simulate", scenario)
    if scheduling.is_simulated:
        raise InvalidArgument("simulate: a scenario cannot start a simulation of its own")
    seed = at_least("simulate", "seed", seed, 0)
    seeds = range(seed, seed + at_least("simulate", "schedules", schedules, 1))
    count = at_least("simulate", "devices", devices, 1)
    require_device(device)
    watchdog = Watchdog()

    def run_all() -> str:
        digest = ""
        for each in seeds:
            run = _ScenarioRun(scenario, each, faults, device, count)
            outcome = run_schedule(f"scenario {each}", run.conduct, watchdog, is_users=True)
            if run.refusal is not None:
                raise run.refusal
            if outcome.findings:
                _fail(outcome, each, run.struck)
            digest = digest_of((digest, outcome.digest))
        return digest

    try:
        return watchdog.run(run_all)
    except (AssertionError, TensactError) as error:
        raise error.with_traceback(None) from error.__cause__  # Our frames would only be noise.


def _fail(outcome: Outcome, seed: int, struck: list[str]) -> None:
    cause = next((finding.error for finding in outcome.findings if finding.error), None)
    lines = [finding.message for finding in outcome.findings]
    lines += [f"Fault: {each}" for each in struck]
    lines.append(f"To replay it, call simulate with seed={seed}, schedules=1 and all else the same")
    raise AssertionError("\n".join(lines)) from cause


@dataclass
class _ScenarioRun:
    """One schedule of a scenario."""

    scenario: Scenario
    seed: int
    faults: bool
    device: str | ProvidesSessions
    count: int
    struck: list[str] = field(default_factory=list)
    # Why the scenario cannot be simulated at all.
    refusal: TensactError | None = None
    _playing: bool = True

    def conduct(self, scheduler: Scheduler, findings: list[Finding]) -> None:
        rt = Runtime()
        set_fusion(rt, FusionSettings(eager=True))  # Otherwise measured times would decide.
        devices = spawn_devices(rt, self.device, self.count)
        injector = scheduling.Thread(
            target=self._inject, args=(scheduler, rt, devices), name="faults"
        )
        if self.faults:
            injector.start()
        play(self.scenario, Scene(rt, devices, self.seed, partial(self._note, findings)))
        self._playing = False
        injector.join()
        if not findings:  # An error's traceback holds tensors.
            findings += held_memory(rt)
        try:
            rt.close(None)
        except TensactError as error:
            self._note(findings, error)
        settle()

    def _note(self, findings: list[Finding], error: BaseException) -> None:
        if isinstance(error, Unsupported) and "a simulation" in str(error):
            self.refusal = error
        excused = isinstance(error, DeviceLost) and _PLANTED in str(error)
        if not excused and all(finding.error is not error for finding in findings):
            findings.append(Finding.of(error))

    def _inject(self, scheduler: Scheduler, rt: Runtime, devices: list[Device]) -> None:
        rng = Random(f"faults {self.seed}")
        for _ in range(rng.randint(1, 3)):
            # A scenario's length is not known, so the moments are spread over several scales.
            scheduler.pause(rng.randrange(rng.choice([30, 100, 300, 3000])))
            if not self._playing or supervisor_of(rt).dead is not None:
                return
            if rng.random() < 0.6:
                device = rng.choice(devices)
                self.struck.append(f"{device.name} was lost at turn {scheduler.turns}")
                lost = DeviceLost(f"{device.name} was lost: {_PLANTED}")
                expect_losses(device)
                slot_of(device).address.kill(Failure(lost))
            else:
                config = rng.choice(CONFIGS)
                self.struck.append(f"the selector took {config} at turn {scheduler.turns}")
                with suppress(RuntimeStateError):  # The scenario has closed the runtime.
                    rt.selector.configure(config)
