"""When a session fuses. Only `Runtime(fusion=...)` is public; tests set the rest."""

from typing import NamedTuple

# The most ops in a run. This bounds a loop's code, and the work that is past cancelling.
MAX_RUN_OPS = 32
# The same, for repeats of a series that end in a new tensor, and are joined into one program.
MAX_JOINED_OPS = 64
# The most ops in the repeats of one series that are taken from the queue together.
MAX_REPEATED_OPS = 512
# As `min_bytes`, this turns fusion off, since no op is so large.
NEVER = 1 << 63


class FusionSettings(NamedTuple):
    # Smaller ops are never held to wait for more.
    min_bytes: int = 4 << 20
    # Whether to compile and use every loop at once, whatever that costs.
    eager: bool = False
    # How long a run waits, in all, for more ops to arrive.
    hold_seconds: float = 1e-3
    # On the CPU, ops from this size are fused with those that are queued behind them already.
    replays_from: int = 48 << 10


FUSION_ON = FusionSettings()
FUSION_OFF = FusionSettings(NEVER)
