"""A shared worker's end of a socket, on which one app cannot use up the memory of all."""

import os
import time

from tensact.actors.remote.channel import Channel, Entry

# Payloads and pickles are not in a packet's body, so no real one comes near this.
MAX_BODY_BYTES = 1 << 30
_PIECE_BYTES = 1 << 20
# An app that leaves so many answers unread, beyond what the socket holds, is not read either.
_MAX_UNSENT = 16
_PAUSE_SECONDS = 0.001
_MAX_PAUSE_SECONDS = 0.05


class GuardedChannel(Channel):
    def read(self) -> tuple[bytes, list[Entry], int]:
        pause = _PAUSE_SECONDS
        while self.unsent >= _MAX_UNSENT:
            time.sleep(pause)
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)
        return super().read()

    def _take(self, nbytes: int) -> bytes:
        """Memory is spent as bytes arrive, and not as they are announced."""
        take = super()._take
        if nbytes <= _PIECE_BYTES:
            return take(nbytes)
        if nbytes > MAX_BODY_BYTES:
            raise ValueError(f"a packet's body has at most {MAX_BODY_BYTES} bytes, not {nbytes}")
        return b"".join(take(min(_PIECE_BYTES, left)) for left in range(nbytes, 0, -_PIECE_BYTES))

    def close(self) -> None:
        self.shut_down()
        with self._lock:  # A shared actor may be in a write that is just starting the writer.
            pass
        super().close()
        while self.descriptors:  # They came with packets that were never read.
            os.close(self.descriptors.pop())
