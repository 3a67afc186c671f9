"""`simulate`: a user's scenario, under many schedules."""

from collections.abc import Collection

from tensact.actors.core.scheduling import scheduling
from tensact.backends.interface.backend import ProvidesSessions
from tensact.tensors.arguments import at_least, flag
from tensact.tensors.errors import InvalidArgument, TensactError
from tensact.testing.simulation.schedule import require_device
from tensact.testing.simulation.scheduler import digest_of
from tensact.testing.simulation.user_code import UserCode
from tensact.testing.simulation.watchdog import Watchdog
from tensact.testing.stress.scenario import Scenario, require_scenario


def simulate(
    scenario: Scenario,
    *,
    schedules: int = 100,
    seed: int = 0,
    faults: bool | Collection[str] = False,
    device: str | ProvidesSessions = "cpu",
    devices: int = 2,
    lines: bool = True,
) -> str:
    """Run `scenario(scene)` on a new Runtime in each of `schedules` orders, on one thread.

    Its threads, locks, queues, sleeps, Pykka actors and asyncio are simulated too, and with `lines`
    its threads also take turns between their lines. The first schedule that raises, hangs or leaks
    is an AssertionError, with a timeline and the seed that replays it. `faults` is True, or some of
    "device", "selector", "cancel" and "timeout"; the scenario may let their errors through.
    Gives a digest of the schedules, which the same seed repeats.
    """
    # These import asyncio, which the command line should not wait for.
    from tensact.testing.simulation.app_faults import kinds_of
    from tensact.testing.simulation.explanation import explained
    from tensact.testing.simulation.scenario_run import ScenarioRun, Setup
    from tensact.testing.simulation.stand_ins.installation import stand_ins_installed
    from tensact.testing.simulation.thread_state import KnownLocals

    __tracebackhide__ = True
    require_scenario("simulate", scenario)
    if scheduling.is_simulated:
        raise InvalidArgument("simulate: a scenario cannot start a simulation of its own")
    seed = at_least("simulate", "seed", seed, 0)
    seeds = range(seed, seed + at_least("simulate", "schedules", schedules, 1))
    count, lines = at_least("simulate", "devices", devices, 0), flag("simulate", "lines", lines)
    require_device(device)
    kinds, user_code = kinds_of(faults), UserCode(scenario)
    watchdog = Watchdog(user_code)
    setup = Setup(
        scenario, kinds, device, count, lines, user_code, KnownLocals(user_code), watchdog
    )

    def run_all() -> str:
        digest = ""
        for each in seeds:
            run = ScenarioRun(setup, each).run()
            if run.findings:
                raise explained(setup, each, run)
            digest = digest_of((digest, run.scheduler.digest()))
        return digest

    try:
        with stand_ins_installed(user_code):
            return watchdog.run(run_all)
    except (AssertionError, TensactError) as error:
        raise error.with_traceback(None) from error.__cause__  # Our frames would only be noise.
