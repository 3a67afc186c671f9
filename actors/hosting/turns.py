"""Decides what a hosted actor does next: a call, a batch, or one item of a stream."""

import math
from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import Any

from tensact.actors.hosting.members import BATCHED
from tensact.actors.hosting.messages import STREAM_WINDOW, Call, Client
from tensact.actors.session.batches import BatchRule


@dataclass(slots=True, eq=False)
class Flow:
    """A generator that a call has started."""

    client: Client
    number: int
    name: str
    generator: Any
    # The weight of the items that it may still give before its consumer takes more.
    room: int = STREAM_WINDOW


class Turns:
    """Calls go in order of arrival. Streams that have room take turns with them, item by item."""

    def __init__(self) -> None:
        self.calls: OrderedDict[tuple[Client, int], Call] = OrderedDict()
        self.flows: dict[tuple[Client, int], Flow] = {}
        self.flowing: deque[Flow] = deque()
        self.rules: dict[str, BatchRule] = {}
        self.hurried: set[Client] = set()

    def calls_due(self) -> float:
        """When the first call is to run, alone or with its batch."""
        if not self.calls:
            return math.inf
        first = next(iter(self.calls.values()))
        if first.kind != BATCHED:
            return 0.0
        waiting, rule = 0, self.rules[first.name]
        for call in self.calls.values():
            waiting += call.name == first.name
            # No other kind of call is kept waiting for a batch to fill.
            is_urgent = call.kind != BATCHED or call.client in self.hurried
            if is_urgent or waiting >= rule.max_batch_size:
                return 0.0
        return rule.due(waiting, first.arrival)

    def take_calls(self) -> list[Call]:
        """The first call, with those that join its batch. None passes its own client's call."""
        _, first = self.calls.popitem(last=False)
        batch, held_back = [first], set()
        if first.kind == BATCHED:
            for call in self.calls.values():
                if len(batch) == self.rules[first.name].max_batch_size:
                    break
                if call.kind != BATCHED:
                    held_back.add(call.client)
                elif call.name == first.name and call.client not in held_back:
                    batch.append(call)
            for call in batch[1:]:
                del self.calls[call.client, call.number]
        return batch

    def give_room(self, key: tuple[Client, int], weight: int) -> None:
        if (flow := self.flows.get(key)) is not None:
            was_full, flow.room = flow.room <= 0, flow.room + weight
            if was_full and flow.room > 0:
                self.flowing.append(flow)

    def withdraw(self, key: tuple[Client, int]) -> Flow | None:
        """Gives the flow that is to be closed, if it is one."""
        self.calls.pop(key, None)
        flow = self.flows.pop(key, None)
        if flow is not None and flow in self.flowing:
            self.flowing.remove(flow)
        return flow

    def keys_of(self, client: Client | None) -> list[tuple[Client, int]]:
        """With None, those of every client."""
        return [key for key in (*self.calls, *self.flows) if client in (None, key[0])]
