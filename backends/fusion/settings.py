"""When a session fuses. Only `Runtime(fusion=...)` is public; tests set the rest."""

from typing import NamedTuple

# A run takes no more ops than this, which bounds a loop's code and what cannot be cancelled.
MAX_RUN_OPS = 32
# No op has this many bytes.
NEVER = 1 << 63


class FusionSettings(NamedTuple):
    # Smaller ops are never held: finding a run's loop would cost more than the loop could save.
    min_bytes: int = 4 << 20
    # Whether to compile and use every loop at once, whatever that costs.
    eager: bool = False
    # How long a run waits, in all, for its successors.
    hold_seconds: float = 1e-3


FUSION_ON = FusionSettings()
FUSION_OFF = FusionSettings(NEVER)
