"""When a lost device is started again, and when it is given up on."""

from dataclasses import dataclass, field

RESTART_PERIOD_SECONDS = 60.0
# A device that has run for this long is restarted at once.
HEALTHY_SECONDS = 10.0
FIRST_DELAY_SECONDS = 0.25
MAX_DELAY_SECONDS = 10.0


@dataclass
class Backoff:
    """Its clock runs only while the device is up, so restarts that fail always reach the limit."""

    max_delay: float = MAX_DELAY_SECONDS
    _next_delay: float = 0.0
    _uptime: float = 0.0
    # The uptime at each recent restart.
    _restarts: list[float] = field(default_factory=list)

    def delay_after(self, seconds_up: float, max_restarts: int) -> float | None:
        """Count a loss, and give the seconds until its restart, or None if there is to be none."""
        self._uptime += seconds_up
        recent = [when for when in self._restarts if self._uptime - when < RESTART_PERIOD_SECONDS]
        if len(recent) >= max_restarts:
            return None
        self._restarts = [*recent, self._uptime]
        delay = 0.0 if seconds_up >= HEALTHY_SECONDS else min(self._next_delay, self.max_delay)
        self._next_delay = max(2 * delay, FIRST_DELAY_SECONDS)
        return delay
