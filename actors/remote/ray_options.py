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

# Where Ray keeps the names of named devices, whichever namespace an app is in.
NAMESPACE = "tensact"
MAX_APPS = 1024
# An app has at most five calls in flight. The rest is for those that are about to be refused.
_NAMED = {
    "namespace": NAMESPACE,
    "get_if_exists": True,
    "lifetime": "detached",
    "max_concurrency": 8 * MAX_APPS,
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


def named_actor_options(kind: str, given: Mapping[str, Any] | None, name: str) -> dict[str, Any]:
    options = actor_options(kind, given)
    if taken := sorted({"name", "namespace"}.intersection(options)):
        raise InvalidArgument(
            f"spawn: ray_options cannot set {', '.join(taken)} for a named device, which Ray "
            f"knows as {name!r} in the namespace {NAMESPACE!r}"
        )
    return {**options, **_NAMED, "name": name}


def require_same_options(name: str, running: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
    """An option that an app leaves out is taken as it is."""
    conflicts = [
        "another runtime_env"  # It may hold secrets.
        if option == "runtime_env"
        else f"{option}={running.get(option)!r}, but this app asked for {option}={wanted!r}"
        for option, wanted in asked.items()
        if wanted is not None and _comparable(wanted) != _comparable(running.get(option))
    ]
    if conflicts:
        raise InvalidArgument(
            f"spawn: ray_options conflict: the device {name!r} is running with "
            f"{'; and with '.join(conflicts)}"
        )


def _comparable(value: Any) -> Any:
    """Ray's scheduling strategies compare by identity."""
    if isinstance(value, Mapping):
        return {key: _comparable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(each) for each in value]
    kind: Any = type(value)
    if kind.__eq__ is object.__eq__ and hasattr(value, "__dict__"):
        return kind, _comparable(vars(value))
    return value
