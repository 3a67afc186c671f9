"""Selector: the handle with which an app steers the choice between lists and strided arrays."""

from tensact.actors.core.address import Address
from tensact.actors.core.replies import Waiter
from tensact.actors.session.messages import Convert
from tensact.actors.supervision.selector_actor import Calibrate, Configure
from tensact.backends.lists.kernels import has_kernel
from tensact.sender import ref_of, require_tensor, sender_of
from tensact.tensor import Tensor
from tensact.tensors import ops
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.ops import OperationType
from tensact.tensors.plan import example_plan
from tensact.tensors.policy import Explanation, PolicyBoard
from tensact.tensors.selection import TensorConfig, default_config, should_use_strided
from tensact.tensors.storage import storage_of

_TYPICAL_OP = {
    OperationType.SEQUENTIAL: ops.ADD,
    OperationType.RANDOM_ACCESS: ops.GET_ELEMENT,
    OperationType.MATRIX_OP: ops.MATMUL,
}


def check_config(config: object) -> None:
    if config is not None and not isinstance(config, TensorConfig):
        raise InvalidArgument(f"selector: expected a TensorConfig or None, not {config!r}")


class Selector:
    """Decides whether each CPU op runs on lists or on strided arrays."""

    def __init__(self, address: Address, board: PolicyBoard) -> None:
        self._address = address
        self._board = board

    @property
    def config(self) -> TensorConfig | None:
        """The config being followed, or None while the measured costs decide."""
        return self._board.policy.config

    def configure(self, config: TensorConfig | None) -> None:
        """Follow `config`, or with None the measured costs, for every op sent from now on."""
        check_config(config)
        waiter: Waiter[None] = Waiter("configure")
        self._address.post(Configure(waiter, config))
        waiter.wait()

    def calibrate(self) -> None:
        """Measure the costs again on this machine. Best done while idle."""
        waiter: Waiter[None] = Waiter("calibrate")
        self._address.post(Calibrate(waiter))
        waiter.wait()

    def explain(self, op: OperationType | str, tensor: Tensor) -> Explanation:
        """What would be picked for an op, by name or class, on `tensor` after its queued ops."""
        if not isinstance(op, OperationType) and not (isinstance(op, str) and op in ops.OPS):
            raise InvalidArgument(
                f"explain: {op!r} is neither an OperationType nor one of {', '.join(ops.OPS)}"
            )
        require_tensor("explain", tensor)
        named = ops.OPS[op] if isinstance(op, str) else _TYPICAL_OP[op]
        held = sender_of(tensor).inspect("explain", ref_of(tensor))
        if held.fixed:
            return Explanation(
                "list" if held.is_list else "strided", "this back end has one representation"
            )
        if not has_kernel(named):
            return Explanation("strided", f"{named.name} has no list kernel")
        plan = example_plan(named, tensor.shape, tensor.dtype)
        count = sum(not spec.is_number for spec in plan.operands)
        return self._board.policy.explain(plan, [held._replace(spec=ref_of(tensor).spec)] * count)


def ensure_optimal(t: Tensor, op: OperationType, config: TensorConfig) -> Tensor:
    """Queue a conversion to the form that `config` picks for `op`, if one is needed."""
    require_tensor("ensure_optimal", t)
    strided = should_use_strided(t, op, config)
    sender_of(t).mailbox.require_open()
    sender_of(t).mailbox.post(Convert(storage_of(ref_of(t)), strided))
    return t


def for_matmul(t: Tensor) -> Tensor:
    """`ensure_optimal` for matrix ops, under the default config."""
    return ensure_optimal(t, OperationType.MATRIX_OP, default_config())


def for_reduction(t: Tensor) -> Tensor:
    """`ensure_optimal` for sequential ops, under the default config."""
    return ensure_optimal(t, OperationType.SEQUENTIAL, default_config())


def for_indexing(t: Tensor) -> Tensor:
    """`ensure_optimal` for random access, under the default config."""
    return ensure_optimal(t, OperationType.RANDOM_ACCESS, default_config())
