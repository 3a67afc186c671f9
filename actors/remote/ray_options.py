"""From `ray_options` to the options of a device's Ray actor."""

from collections.abc import Mapping
from typing import Any

from tensact.tensors.errors import InvalidArgument

# Ray neither restarts nor retries, since a replayed packet would corrupt the link. One thread
# takes packets in while the other waits for packets to give back.
_FIXED = {"max_restarts": 0, "max_task_retries": 0, "max_concurrency": 2}
_RESERVED = {
    *_FIXED,
    "allow_out_of_order_execution",
    "concurrency_groups",
    "get_if_exists",
    "lifetime",
    "max_pending_calls",
}


def actor_options(kind: str, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Ray checks the names and values that this passes on."""
    if given is not None and not isinstance(given, Mapping):
        raise InvalidArgument(f"spawn: ray_options must be a mapping, not {given!r}")
    options = dict(given or {})
    if reserved := sorted(_RESERVED.intersection(options)):
        raise InvalidArgument(
            f"spawn: ray_options cannot set {', '.join(reserved)}: the runtime orders a device's "
            "calls, restarts it and ends it"
        )
    if kind.startswith("cuda:") and options.get("num_gpus") is None:
        if kind != "cuda:0":
            raise InvalidArgument(
                f"spawn: Ray picks the GPU and shows it as 'cuda:0'; {kind!r} needs more than "
                "one, through ray_options={'num_gpus': ...}"
            )
        options["num_gpus"] = 1
    return {"enable_task_events": False, **options, **_FIXED}
