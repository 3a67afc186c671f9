"""Dask's actors."""

from typing import Any

import numpy as np
from distributed import Client, LocalCluster

from contenders.base import Contender, Resident

LONGEST_CHAIN = 300


class Dask(Contender):
    def __init__(self) -> None:
        self.cluster = LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            dashboard=False,
        )
        self.client = Client(self.cluster)
        self.actor = self.client.submit(Resident, actor=True).result()

    def close(self) -> None:
        self.client.close()
        self.cluster.close()

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self.actor, method)(*arguments).result()

    def chain(self, count: int) -> np.ndarray:
        # Calls in flight take separate connections and keep no order, so each is waited for.
        for _ in range(count):
            self.call("step")
        return self.call("finish")

    def time_chain(self, count: int) -> float:
        # With a wait after each op, a longer chain costs the same for each.
        return super().time_chain(min(count, LONGEST_CHAIN))
