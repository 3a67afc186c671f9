"""Bugs that the stress tester must find. Each is one edit to one source file."""

from typing import NamedTuple


class Mutant(NamedTuple):
    name: str
    path: str
    # Occurs exactly once in the file.
    old: str
    new: str
    # What the tester may report it as.
    kinds: tuple[str, ...]
    faults: bool = False


HANG, WRONG, LEAK = ("hangs",), ("wrong_results",), ("leaks",)

MUTANTS = (
    Mutant(
        "lost-wake-up",
        "actors/session/mailbox.py",
        "        if self.blocked and done >= self._wake_due:\n",
        "        if len(self.blocked) == 1 and done >= self._wake_due:\n",
        HANG,
    ),
    Mutant(
        "turn-not-passed-on",
        "actors/session/mailbox.py",
        "self.blocked.remove(turn)\n        self._wake_first()\n",
        "self.blocked.remove(turn)\n",
        HANG,
    ),
    Mutant(
        "wake-before-delivery",
        "actors/session/transfer.py",
        "self.arrived.append(outcome)\n        self.target.post(WAKE)\n",
        "self.target.post(WAKE)\n        self.arrived.append(outcome)\n",
        HANG,
    ),
    Mutant(
        "write-overtakes-parked-ops",
        "actors/session/session_actor.py",
        "is Compute and not backlog and",
        "is Compute and (not backlog or message.plan.destination is not None) and",
        WRONG,
    ),
    Mutant(
        "early-free",
        "actors/session/session_actor.py",
        "payload = self.executor.share(storage_of(message.source))\n",
        "payload = self.executor.share(storage_of(message.source))\n"
        "                self.mailbox.memory.release(storage_of(message.source))\n",
        WRONG,
    ),
    Mutant(
        "credit-not-returned",
        "actors/session/session_actor.py",
        "self._retire(transfer.cost)\n        self._completion.deliver(",
        "self._retire(0 if isinstance(outcome, Failure) else transfer.cost)\n"
        "        self._completion.deliver(",
        LEAK,
        faults=True,
    ),
    Mutant(
        "transfer-aliases-source",
        "backends/execution/cpu_executor.py",
        "if dtype == ref.spec.dtype:\n            return self.snapshot(ref)\n",
        "if dtype == ref.spec.dtype:\n            return np.asarray(self.read(ref), order='C')\n",
        WRONG,
    ),
    Mutant(
        "failed-write-left-stale",
        "backends/execution/executor.py",
        "not (storage.sealed and storage.data is not None):",
        "storage.data is None:",
        WRONG,
        faults=True,
    ),
    Mutant(
        "cancel-races-start",
        "actors/session/session_actor.py",
        """                del target.unclaimed
        except AttributeError:
            self.executor.fail(target, cancellation(plan.op.name))
        else:
            try:
                shortcut = self._shortcuts.get(plan)
                if shortcut is None or not shortcut(message.operands, target):
                    self._run(plan, message.operands, target)
""",
        """                target.unclaimed
        except AttributeError:
            self.executor.fail(target, cancellation(plan.op.name))
        else:
            try:
                try:
                    self._run(plan, message.operands, target)
                finally:
                    target.claim()
""",
        WRONG,
        faults=True,
    ),
    Mutant(
        "backlog-not-swept",
        "actors/session/mailbox.py",
        "        for message in _drain(self.backlog):\n            refuse(message, self.dead)\n",
        "",
        HANG,
        faults=True,
    ),
    Mutant(
        "refused-send-not-delivered",
        "actors/session/messages.py",
        "self.transfer.deliver(failure)",
        "self.transfer.arrived.append(failure)",
        HANG,
        faults=True,
    ),
    Mutant(
        "idle-session-pins-tensor",
        "actors/session/session_actor.py",
        "            del message  # An idle session must pin no tensor.\n",
        "",
        LEAK,
    ),
    Mutant(
        "fusion-skips-held-result",
        "backends/fusion/holders.py",
        "type(ref) is Storage and not others[id(ref)]}",
        "type(ref) is Storage and others[id(ref)] <= 1}",
        WRONG,
    ),
    Mutant(
        "cancelled-call-runs",
        "actors/hosting/proxy.py",
        "cancelled() if pending.can_be_withdrawn else not pending.future.begin():",
        "cancelled():",
        WRONG,
        faults=True,
    ),
    Mutant(
        "request-overtakes-call",
        "actors/hosting/turns.py",
        " and call.client not in held_back:",
        ":",
        WRONG,
    ),
    Mutant(
        "dropped-stream-stays-open",
        "actors/hosting/proxy.py",
        "kind is Abandoned or kind is StreamDropped:",
        "kind is Abandoned:",
        LEAK,
    ),
    Mutant(
        "lost-call-not-failed",
        "actors/hosting/proxy.py",
        "                address.fail(number, failure)\n            address.handed_over.clear()\n",
        "                if number not in address.handed_over:\n"
        "                    address.fail(number, failure)\n",
        HANG,
        faults=True,
    ),
)
