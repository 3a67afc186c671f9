"""A payload in Ray's object store."""

from queue import SimpleQueue

import numpy as np

from tensact.actors.remote.link import Parcel
from tensact.actors.remote.ray_access import Ending, Kept, summary
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import DeviceLost

# Ray sends anything smaller inside the call itself.
PARCEL_FROM_BYTES = 100 << 10


class RayParcel(Parcel):
    """The app owns the object, so it outlives the worker that made it, though not its node."""

    def __init__(self, stored: Kept, unwanted: Ending | None = None) -> None:
        self.stored = stored
        self._unwanted = unwanted or Ending()

    def open(self) -> HostArray:
        access, unwanted, wakes = self.stored.access, self._unwanted, SimpleQueue[object]()
        try:
            with access.calling():
                fetched = self.stored.fetch(wakes)
            with access.ending.waking(wakes), unwanted.waking(wakes):
                while not fetched.done() and not unwanted.has_come:
                    access.require_open()
                    wakes.get()
            data = fetched.result(0)
        except Exception as error:
            reason = summary(error)
            raise DeviceLost(f"a payload in Ray's object store was lost: {reason}") from None
        return np.array(data)
