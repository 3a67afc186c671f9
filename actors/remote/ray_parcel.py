"""A payload in Ray's object store."""

from concurrent.futures import FIRST_COMPLETED, Future, wait

import numpy as np

from tensact.actors.remote.link import Parcel
from tensact.actors.remote.ray_access import Kept, summary
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import DeviceLost

# Ray sends anything smaller inside the call itself.
PARCEL_FROM_BYTES = 100 << 10


class RayParcel(Parcel):
    """The app owns the object, so it outlives the worker that made it, though not its node."""

    def __init__(self, stored: Kept, unwanted: Future[None] | None = None) -> None:
        self.stored = stored
        self._unwanted = unwanted or Future()

    def open(self) -> HostArray:
        try:
            with self.stored.access.calling():
                fetched = self.stored.fetch()
            wait([fetched, self._unwanted], return_when=FIRST_COMPLETED)
            data = fetched.result(0)
        except Exception as error:
            reason = summary(error)
            raise DeviceLost(f"a payload in Ray's object store was lost: {reason}") from None
        return np.array(data)
