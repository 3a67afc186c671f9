"""Process and Ray placement beside Ray, Dask, xoscar and Monarch.

Every runtime has a process of its own. One peer runs at a time, and takes turns with Tensact.
Exits non-zero if a target is missed or a runtime fails.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from statistics import median
from typing import NamedTuple

from contenders.hosted import Failed, Hosted, hosted
from harness import Figure, duration, listing, report, take_turns

SHARED_ROWS = ("round_trip", "call", "large_call", "chain", "upload", "download")
ROWS = (*SHARED_ROWS, "awaited_call", "spawn", "two_devices", "ray_placement")
AWAITED_ROWS = (*SHARED_ROWS, "awaited_call", "spawn")
TENSACT = ("Tensact", "on_tensact:Tensact")
MIB = 2**20


class Peer(NamedTuple):
    name: str
    path: str
    package: str
    rows: tuple[str, ...] = (*SHARED_ROWS, "spawn")


PEERS = {
    "ray": Peer("Ray", "on_ray:Ray", "ray", (*SHARED_ROWS, "spawn", "ray_placement")),
    "ray_graph": Peer("Ray's compiled graph", "on_ray:RayGraph", "ray", ("round_trip",)),
    "dask": Peer("Dask", "on_dask:Dask", "distributed"),
    "xoscar": Peer("xoscar", "on_xoscar:Xoscar", "xoscar", AWAITED_ROWS),
    "monarch": Peer("Monarch", "on_monarch:Monarch", "monarch", AWAITED_ROWS),
}


@dataclass(frozen=True)
class Sizes:
    """The amount of work in one sample of each row, and the number of samples."""

    round_trip: int = 300
    call: int = 300
    awaited_call: int = 300
    large_call: int = 64 * MIB
    chain: int = 4000
    upload: int = 64 * MIB
    download: int = 64 * MIB
    two_devices: int = 3_000_000
    rounds: int = 7
    starts: int = 3
    # Ray's store frees late, so its first ten or so large objects land on untouched pages.
    payload_warm_ups: int = 12

    def warm_ups(self, row: str) -> int:
        return self.payload_warm_ups if row in ("large_call", "upload", "download") else 1


QUICK = Sizes(
    20, 20, 20, 4 * MIB, 200, 4 * MIB, 4 * MIB, 200_000, rounds=1, starts=1, payload_warm_ups=1
)


class Pair(NamedTuple):
    """Median seconds of Tensact and of what took turns with it."""

    ours: float
    theirs: float

    @property
    def speedup(self) -> float:
        return self.theirs / self.ours


# None where the peer is not installed.
Outcome = Pair | Failed | None
Sampler = Callable[[], float]


def compare(ours: Sampler, theirs: Sampler, rounds: int, warm_ups: int = 1) -> Pair | Failed:
    try:
        return Pair(**take_turns({"ours": ours, "theirs": theirs}, rounds, warm_ups))
    except Failed as failure:
        return failure


def start_seconds(name: str, path: str) -> float:
    with hosted(name, path) as contender:
        return contender.start_seconds


def measure(tensact: Hosted, peer: Peer, rows: Sequence[str], sizes: Sizes) -> dict[str, Outcome]:
    if find_spec(peer.package) is None:
        return dict.fromkeys(rows)
    print(f"Timing {peer.name}", file=sys.stderr)
    outcomes: dict[str, Outcome] = {}
    try:
        with hosted(peer.name, peer.path) as other:
            for row in rows:
                if row in SHARED_ROWS:
                    ours = partial(tensact.sample, row, getattr(sizes, row))
                    theirs = partial(other.sample, row, getattr(sizes, row))
                elif row == "awaited_call":
                    ours = partial(tensact.sample, row, sizes.awaited_call)
                    theirs = partial(other.sample, "call", sizes.awaited_call)
                elif row == "ray_placement":
                    ours = partial(other.sample, "placed_chain", sizes.chain)
                    theirs = partial(other.sample, "chain", sizes.chain)
                else:
                    continue
                outcomes[row] = compare(ours, theirs, sizes.rounds, sizes.warm_ups(row))
        if "spawn" in rows:  # Both have started once by now, which was the warm-up.
            starts = [
                (start_seconds(*TENSACT), start_seconds(peer.name, peer.path))
                for _ in range(sizes.starts)
            ]
            outcomes["spawn"] = Pair(*map(median, zip(*starts, strict=True)))
    except Failed as failure:
        return dict.fromkeys(rows, failure) | outcomes
    return outcomes


def against(work: str, outcomes: Mapping[str, Outcome], target: float | None) -> Figure:
    """Tensact's speed over that of whichever of these comes closest to it."""
    details = []
    for name, outcome in outcomes.items():
        if isinstance(outcome, Pair):
            details.append(f"{name} {duration(outcome.theirs)} (Tensact {duration(outcome.ours)})")
        else:
            details.append(f"{name} skipped, not installed" if outcome is None else str(outcome))
    speedups = [outcome.speedup for outcome in outcomes.values() if isinstance(outcome, Pair)]
    failed = any(isinstance(outcome, Failed) for outcome in outcomes.values())
    return Figure(work, "; ".join(details), min(speedups, default=None), "≥", target, failed=failed)


def titles(sizes: Sizes) -> dict[str, str]:
    return {
        "round_trip": "Add two resident small tensors and get the result",
        "call": "A hosted method, 4 KiB each way",
        "awaited_call": "A hosted method, 4 KiB each way, awaited",
        "large_call": f"A hosted method, {sizes.large_call // MIB} MiB each way",
        "chain": f"{sizes.chain:,} dependent small ops, each",
        "upload": f"{sizes.upload // MIB} MiB in, warm",
        "download": f"{sizes.download // MIB} MiB out, private and writable",
        "spawn": "New interpreter to first result",
        "two_devices": "Two devices on GIL-bound work",
        "ray_placement": f"Ray placement, {sizes.chain:,} dependent small ops, each",
    }


BEST = "the best peer"
# The least speed-up over a peer, or over the best of them. None is shown but not judged.
TARGETS: dict[str, dict[str, float | None]] = {
    "round_trip": {"Ray": 12, BEST: 3},
    "call": {"Ray": 6, "xoscar": 2, "Monarch": 2, "Dask": None},
    "awaited_call": {"xoscar": None, "Monarch": None},
    "large_call": {"Ray": 2, BEST: None},
    "chain": {"Ray": 25, BEST: 10},
    "upload": {BEST: None},
    "download": {"Ray": 2, BEST: None},
    "spawn": {"Ray": 10, BEST: None},
    "two_devices": {},
    "ray_placement": {"Ray": 10},
}


def own_figures(tensact: Hosted, row: str, sizes: Sizes, *, alone: bool) -> Iterator[Figure]:
    """The figures that need no peer."""
    title = titles(sizes)[row]
    if row == "upload":
        samplers = (partial(tensact.sample, work, sizes.upload) for work in ("upload", "copy"))
        outcome = compare(*samplers, sizes.rounds, sizes.warm_ups(row))
        yield against(f"{title}: speed against a memory copy", {"Copy": outcome}, 0.8)
    elif row == "two_devices":
        works = ("two_devices", "one_device")
        samplers = (partial(tensact.sample, work, sizes.two_devices) for work in works)
        outcome = compare(*samplers, sizes.rounds)
        yield against(f"{title}: speed against one", {"One device": outcome}, 1.7)
    elif alone and row != "ray_placement":
        if row == "spawn":
            sampler = partial(start_seconds, *TENSACT)
        else:
            sampler = partial(tensact.sample, row, getattr(sizes, row))
        times = take_turns({"Tensact": sampler}, sizes.rounds, sizes.warm_ups(row))
        yield Figure(title, listing(times), None, "≥", None)


def figures(rows: Sequence[str], peers: Sequence[Peer], sizes: Sizes) -> list[Figure]:
    outcomes: dict[str, dict[str, Outcome]] = defaultdict(dict)
    table: list[Figure] = []
    with hosted(*TENSACT) as tensact:
        for peer in peers:
            if wanted := [row for row in rows if row in peer.rows]:
                for row, outcome in measure(tensact, peer, wanted, sizes).items():
                    outcomes[row][peer.name] = outcome
        for row in rows:
            title, found = titles(sizes)[row], outcomes[row]
            alone = not any(isinstance(outcome, Pair) for outcome in found.values())
            table += own_figures(tensact, row, sizes, alone=alone)
            for rival, target in TARGETS[row].items():
                if rivals := {name: found[name] for name in found if rival in (name, BEST)}:
                    table.append(against(f"{title}: speed against {rival}", rivals, target))
    return table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = f"rows ({', '.join(ROWS)}) and peers ({', '.join(PEERS)}); by default all of each"
    parser.add_argument("names", nargs="*", metavar="NAME", help=names)
    parser.add_argument("--tensact-only", action="store_true", help="start no peer")
    parser.add_argument("--quick", action="store_true", help="small counts; judge no target")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*ROWS, *PEERS}:
        parser.error(f"unknown row or peer: {', '.join(sorted(unknown))}")
    rows = [row for row in ROWS if row in arguments.names] or ROWS
    peers = [PEERS[key] for key in PEERS if key in arguments.names]
    if arguments.tensact_only and (peers or "ray_placement" in arguments.names):
        parser.error("--tensact-only goes with no peer, nor with ray_placement, which needs Ray")
    if not peers and not arguments.tensact_only:
        peers = list(PEERS.values())
    try:
        table = figures(rows, peers, QUICK if arguments.quick else Sizes())
    except Failed as failure:
        parser.exit(1, f"{failure}\n")
    if not table:
        parser.error("none of these peers takes part in these rows")
    return report(replace(figure, target=None) if arguments.quick else figure for figure in table)


if __name__ == "__main__":
    sys.exit(main())
