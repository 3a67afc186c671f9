"""Ray's actors, its compiled graph, and Tensact placed on the same cluster."""

import time
from typing import Any

import numpy as np
import ray

from contenders.base import Contender, Resident

# Compiling a graph starts a helper process, whose imports take a core from whoever is being timed.
GRAPH_WARM_UP_SECONDS = 1.5


class GraphResident(Resident):
    def add_on_signal(self, _: int) -> np.ndarray:
        return self.add()  # A graph's node must take the graph's input.


class Ray(Contender):
    body: type[Resident] = Resident

    def __init__(self) -> None:
        # "local" starts a new cluster, whatever else is running or RAY_ADDRESS says.
        ray.init(
            "local", include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1"
        )
        self.actor = ray.remote(self.body).options(enable_task_events=False).remote()
        self.placed: Contender | None = None

    def close(self) -> None:
        try:
            if self.placed is not None:
                self.placed.close()
        finally:
            ray.shutdown()

    def call(self, method: str, *arguments: Any) -> Any:
        return ray.get(getattr(self.actor, method).remote(*arguments))

    def chain(self, count: int) -> np.ndarray:
        step = self.actor.step
        for _ in range(count):
            step.remote()  # One caller's calls run in order.
        return self.call("finish")

    def time_placed_chain(self, count: int) -> float:
        if self.placed is None:
            from contenders.on_tensact import Tensact  # Not part of Ray's start.

            self.placed = Tensact("ray")
        return self.placed.time_chain(count)


class RayGraph(Ray):
    body = GraphResident
    graph: Any = None

    def round_trips(self, count: int) -> list[np.ndarray]:
        # A result is a view of the channel, which stays blocked until the view is dropped.
        return [ray.get(self.graph.execute(0)).copy() for _ in range(count)]

    def time_round_trip(self, count: int) -> float:
        from ray.dag import InputNode

        # An idle graph spins, so it lives for one sample only, and takes no core from Tensact's.
        with InputNode() as signal:
            node = self.actor.add_on_signal.bind(signal)
        self.graph = node.experimental_compile()
        try:
            warm = time.monotonic() + GRAPH_WARM_UP_SECONDS
            while time.monotonic() < warm:
                super().time_round_trip(count)
            return super().time_round_trip(count)
        finally:
            self.graph.teardown()
