"""A payload in Ray's object store."""

import concurrent.futures
import threading
from typing import Any

import numpy as np

from tensact.actors.remote.link import Parcel
from tensact.actors.remote.ray_access import LOOK_SECONDS, RayAccess, summary
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import DeviceLost

# Ray sends anything smaller inside the call itself.
PARCEL_FROM_BYTES = 100 << 10


class RayParcel(Parcel):
    """The app owns the object, so it outlives the worker that made it, though not its node."""

    def __init__(self, access: RayAccess, ref: Any, ended: threading.Event | None = None) -> None:
        self.ref = ref
        self._access = access
        # Set once nobody wants the bytes here.
        self._ended = ended or threading.Event()

    def open(self) -> HostArray:
        try:
            with self._access.calling():
                # Not ray.get: a thread inside it when the app shuts Ray down ends the process.
                future = self.ref.future()
            while not concurrent.futures.wait([future], LOOK_SECONDS).done:
                self._access.check()
                if self._ended.is_set():
                    raise ConnectionError("its link has ended")
            stored = future.result()
        except Exception as error:
            raise DeviceLost(
                f"a payload in Ray's object store was lost: {summary(error)}"
            ) from None
        return np.array(stored)
