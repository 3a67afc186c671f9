"""A case is a few short random programs, the faults that strike them, and an order to run in."""

import re
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import NamedTuple

from tensact.actors.core.scheduling import scheduling
from tensact.backends.fusion.settings import FUSION_ON, FusionSettings
from tensact.backends.interface.backend import ProvidesSessions
from tensact.runtime import Runtime, set_fusion
from tensact.tensors.errors import InvalidArgument, TensactError
from tensact.tensors.selection import TensorConfig
from tensact.testing.counts import counted
from tensact.testing.simulation.backend import Cpu
from tensact.testing.simulation.schedule import (
    Finding,
    Outcome,
    held_memory,
    run_schedule,
    settle,
    spawn_devices,
    still_held,
)
from tensact.testing.simulation.scheduler import Scheduler
from tensact.testing.simulation.watchdog import Watchdog
from tensact.testing.stress import leaks
from tensact.testing.stress.actions import (
    ACTIONS,
    FAULT_ACTIONS,
    Action,
    draw_action,
    hosted,
    send_actions,
)
from tensact.testing.stress.faults import CONFIGS, FAULTS
from tensact.testing.stress.program import Program
from tensact.testing.stress.rig import Rig, is_planted

# As (pending ops, pending bytes). Most are so small that senders block all the time.
QUEUES = ((1, 1 << 16), (2, 256), (4, 1 << 16), (32, 1 << 22))
# Devices, and sessions on each.
SHAPES = ((1, 2), (1, 2), (2, 1), (2, 1), (1, 3), (2, 2))
# Tensors are tiny, so some cases lower the size from which ops are held, and fused.
FUSIONS = (
    *[FUSION_ON] * 4,
    FusionSettings(1),
    *[FusionSettings(1, eager=True)] * 2,
    FusionSettings(eager=True, replays_from=1),
)
_HOSTED = {*hosted.ACTIONS, *hosted.FAULT_ACTIONS}
_INJECTOR = -1
_MAX_TURNS_TO_FAULT = 150


class Item(NamedTuple):
    """One action of a client's program, or one fault. Any of a case's items make a case too."""

    number: int
    client: int
    seed: int


@dataclass(frozen=True)
class Case:
    seed: int
    items: tuple[Item, ...]
    # Which of the seed's schedules. Shrinking tries others, since fewer actions move every turn.
    order: int = 0

    @classmethod
    def draw(cls, seed: int, faults: bool) -> "Case":
        rng = Random(f"case {seed}")
        clients = rng.choice([1, 2, 2, 3])
        fault_share = faults * rng.choice([0.0, 0.1, 0.4])
        drawn = [
            (client, 2 * rng.getrandbits(31) + (rng.random() < fault_share))
            for client in range(clients)
            for _ in range(rng.randint(2, 10 // clients + 1))
        ]
        drawn += [
            (_INJECTOR, rng.getrandbits(32)) for _ in range(faults * rng.choice([0, 0, 1, 2, 3]))
        ]
        return cls(seed, tuple(Item(number, *each) for number, each in enumerate(drawn)))

    @property
    def token(self) -> str:
        return f"{self.order}:{','.join(str(item.number) for item in self.items)}"

    def narrowed(self, token: str) -> "Case":
        match = re.fullmatch(r"([0-9]{1,9}):([0-9]{1,3}(?:,[0-9]{1,3})*)?", token)
        kept = {int(number) for number in match[2].split(",")} if match and match[2] else set()
        items = tuple(item for item in self.items if item.number in kept)
        if match is None or len(items) < len(kept):
            raise InvalidArgument(f"--replay: {token!r} is no part of the case of seed {self.seed}")
        return replace(self, items=items, order=int(match[1]))


class Trial:
    """One run of a case."""

    def __init__(self, case: Case, device: str | ProvidesSessions) -> None:
        self.case = case
        self.checks = self.ops = self.fused_ops = 0
        self.struck: list[str] = []
        self._device = device
        self._listings: dict[str, list[str]] = {}
        self._tables = _action_tables(Random(f"actions {case.seed}"))

    def run(self, watchdog: Watchdog) -> Outcome:
        return run_schedule(f"{self.case.seed} {self.case.order}", self._conduct, watchdog)

    def listing(self) -> list[str]:
        """What each client did, as far as it got."""
        return [
            line
            for name, lines in self._listings.items()
            for line in (f"{name}:", *(f"  {each}" for each in lines))
        ]

    def _conduct(self, scheduler: Scheduler, findings: list[Finding]) -> None:
        self._scheduler, self._findings = scheduler, findings
        rng = Random(f"rig {self.case.seed}")
        count, sessions = rng.choice(SHAPES)
        queues = [rng.choice(QUEUES) for _ in range(sessions)]
        config, fusion = rng.choice(CONFIGS), rng.choice(FUSIONS)
        if fusion is not FUSION_ON:
            config = TensorConfig(force_strided=True)  # Lists are never fused.
        self._listings["setup"] = [
            f"devices: {count}, each with sessions of (pending ops, pending bytes) {queues}",
            f"selector: {config or 'measured costs'}",
            f"fusion: from {counted(fusion.min_bytes, 'byte')}{', at once' * fusion.eager}",
            f"queued series: fused from {counted(fusion.replays_from, 'byte')}",
        ]
        # Starting and closing are much the same in every case, and preempting them is slow.
        scheduler.preempts = thorough = rng.random() < 0.1
        rt = Runtime(selector=config)
        set_fusion(rt, fusion)
        devices = spawn_devices(rt, Cpu() if self._device == "cpu" else self._device, count)
        rig = Rig(rt, devices, queues)
        if self._uses_hosts():
            rig.add_hosts(rng.choice([devices, devices[-1:]]))
        scheduler.preempts = True
        self._run_clients(rig)
        scheduler.preempts = thorough
        if rig.hosts:
            settle()
            rig.repair()
            findings += still_held(partial(leaks.held_calls, rig.hosts))
        findings += held_memory(rt)
        mailboxes = leaks.open_mailboxes(rt)
        self.ops = sum(each.done_ops for each in mailboxes)
        self.fused_ops = sum(each.tally.fused_ops for each in mailboxes)
        findings += [Finding("leaks", message) for message in leaks.held_room(mailboxes)]
        try:
            rt.close(None)
        except TensactError as error:
            if not (any(map(_plants, self.case.items)) and is_planted(error)):
                findings.append(Finding("wrong_results", f"close raised {error!r}"))
        settle()

    def _uses_hosts(self) -> bool:
        if all(_HOSTED.isdisjoint(table) for table in self._tables):
            return False
        seeds = [item.seed for item in self.case.items if item.client != _INJECTOR]
        return any(draw_action(Random(seed), seed, self._tables) in _HOSTED for seed in seeds)

    def _run_clients(self, rig: Rig) -> None:
        threads = []
        for client in sorted({item.client for item in self.case.items}):
            seeds = [item.seed for item in self.case.items if item.client == client]
            name = "faults" if client == _INJECTOR else f"client-{client}"
            work = self._inject if client == _INJECTOR else self._run_program
            threads.append(scheduling.Thread(target=work, args=(name, rig, seeds), name=name))
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def _run_program(self, name: str, rig: Rig, seeds: list[int]) -> None:
        p = Program(rig.sessions, rig.damage, large_share=0, hosts=rig.hosts)
        self._listings[name] = p.lines
        for _ in send_actions(p, seeds, self._tables):
            pass
        for check in p.checks:
            check.future.exception()
        self._scheduler.disarm()  # The verdict takes many calls, and races with nothing.
        if (message := p.verdict()) is not None:
            self._findings.append(Finding("wrong_results", f"in {name}, {message}"))
        self.checks += len(p.checks)
        self.struck += p.faults.elements()

    def _inject(self, name: str, rig: Rig, seeds: list[int]) -> None:
        lines = self._listings[name] = []
        for seed in seeds:
            rng = Random(seed)
            kind = rng.choices(list(FAULTS), [fault.weight for fault in FAULTS.values()])[0]
            self._scheduler.pause(int(_MAX_TURNS_TO_FAULT * rng.random() ** 2))
            lines.append(f"{kind}, at turn {self._scheduler.turns}")
            self.struck.append(kind)
            FAULTS[kind].strike(rig, rng)
            rig.repair()


def _action_tables(rng: Random) -> list[dict[Action, int]]:
    """Most cases keep to a few kinds of action, which then meet each other far more often."""
    if (draw := rng.random()) < 0.3:
        return [ACTIONS, FAULT_ACTIONS]
    if draw < 0.4:
        return [hosted.ACTIONS, hosted.FAULT_ACTIONS]
    return [
        dict.fromkeys(rng.choices(list(table), list(table.values()), k=rng.randint(1, most)), 1)
        for table, most in ((ACTIONS, 6), (FAULT_ACTIONS, 2))
    ]


def _plants(item: Item) -> bool:
    return item.client == _INJECTOR or item.seed % 2 == 1
