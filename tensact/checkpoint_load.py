"""`Session.load`: converts a checkpoint, on the caller's thread, into what the session takes over.

The session goes on with its other work meanwhile, and needs no access to the files.
"""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import DTypeLike

from tensact.actors.core.futures import Future
from tensact.actors.core.replies import refuse_on_actor_thread
from tensact.actors.session.mailbox import Mailbox
from tensact.actors.session.messages import Inspect, Sync
from tensact.backends.checkpoints import catalogue
from tensact.backends.checkpoints.file_set import FileSet
from tensact.backends.checkpoints.files import brief, refusal
from tensact.backends.checkpoints.pages import prefer_huge_pages
from tensact.backends.checkpoints.reader import Reader
from tensact.backends.checkpoints.stored import Stored
from tensact.backends.execution.executor import upload_plan
from tensact.backends.system.paths import path_argument
from tensact.backends.system.threads import ThreadPolicy, end_threads
from tensact.interrupt import Interrupt
from tensact.progress import Report, reporter
from tensact.quantization import QUANTIZED, Per, check_per, floating_dtype, scale_shape
from tensact.sender import Sender, ref_of
from tensact.tensor import Tensor
from tensact.tensors import dtypes
from tensact.tensors.dtypes import KINDS, NAMES, DType, HostArray
from tensact.tensors.errors import InvalidArgument, OutOfMemory
from tensact.tensors.spec import Spec, spec_of
from tensact.tensors.storage import storage_of
from tensact.tensors.tracebacks import clear_locals

# What the name of a float8 tensor's scale ends in: ours first, then another in common use.
_SCALE_SUFFIXES = ("_scale", "_scale_inv")
# Results are allocated this much at a time, so that they can share huge pages, and are handed
# over together, so that the session wakes once for them.
_BATCH_BYTES = 32 << 20
# A checkpoint is read again if a file may have changed, but only so many times in all.
_MAX_READINGS = 3


class _Entry(NamedTuple):
    """A tensor in the checkpoint, and what it is loaded as."""

    stored: Stored
    # By name: the tensor, and after it any scale.
    results: dict[str, Spec]

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.results.values())


def _entries(found: list[Stored], dtype: DType | None, per: Per | None) -> list[_Entry]:
    names = {stored.name for stored in found}
    # Converting either half of a pair that is already scaled would spoil it.
    scaled = {
        name
        for stored in found
        for suffix in _SCALE_SUFFIXES
        if NAMES[stored.dtype] in dtypes.FLOAT8S and stored.name + suffix in names
        for name in (stored.name, stored.name + suffix)
    }
    entries = []
    for stored in found:
        name, shape, own = stored.name, stored.shape, stored.dtype
        if KINDS[own] != "f" or name in scaled:
            results = {name: spec_of(shape, own)}
        elif per is None or len(shape) < 2 or NAMES[own] in dtypes.FLOAT8S:
            results = {name: spec_of(shape, own if dtype is None else dtype)}
        elif (scale_name := name + _SCALE_SUFFIXES[0]) in names:
            raise refusal(stored.where, f"its scale's name, {brief(scale_name)}, is taken")
        else:
            results = {
                name: spec_of(shape, dtypes.by_name(QUANTIZED)),
                scale_name: spec_of(scale_shape(shape, per), dtypes.FLOAT32),
            }
        entries.append(_Entry(stored, results))
    return entries


def _batches(entries: list[_Entry], limit: int) -> Iterator[list[_Entry]]:
    """Consecutive entries of at most `limit` bytes together, or one entry that is larger."""
    batch: list[_Entry] = []
    nbytes = 0
    for entry in entries:
        if batch and nbytes + entry.nbytes > limit:
            yield batch
            batch, nbytes = [], 0
        batch.append(entry)
        nbytes += entry.nbytes
    yield batch


class Load:
    """One call of `load`. Making it checks the arguments, and `run` does the work."""

    def __init__(
        self,
        sender: Sender[Tensor],
        threads: int | None,
        path: Any,
        dtype: DTypeLike | None,
        quantize: Per | None,
        progress: bool | Report | None,
    ) -> None:
        refuse_on_actor_thread("load")
        self._sender, self._mailbox = sender, sender.mailbox
        self._path = path_argument("load", path)
        self._dtype = None if dtype is None else floating_dtype("load", "dtype", dtype)
        if quantize is not None:
            check_per("load", "quantize", quantize)
        if not (progress is None or isinstance(progress, bool) or callable(progress)):
            raise InvalidArgument(f"load: progress is a bool or a function, not {progress!r}")
        self._per, self._progress = quantize, progress
        self._threads = ThreadPolicy(threads)
        self._interrupt = Interrupt()
        self._tensors: dict[str, Tensor] = {}
        # One for each upload that is not yet known to have succeeded, oldest first.
        self._receipts: deque[Future[Any]] = deque()

    def run(self, interrupt: Interrupt | None = None) -> dict[str, Tensor]:
        self._interrupt = interrupt or self._interrupt
        files = FileSet(self._interrupt.check)
        try:
            try:
                self._load(files)
                self._release(files)
                return self._tensors
            except BaseException as error:
                self._abandon(files, error)
                raise
        except BaseException as error:
            self._abandon(files, error)  # Again, in case Ctrl-C cut the first call short.
            if isinstance(error, MemoryError):
                raise OutOfMemory(f"load: {self._path}: {error}") from error
            raise

    def _load(self, files: FileSet) -> None:
        self._mailbox.require_open()
        path = catalogue.locate(self._path)
        for reading in range(_MAX_READINGS):
            self._tensors.clear()
            # Progress never goes backwards, so only the first reading reports it.
            self._read(path, files, False if reading else self._progress)
            in_doubt = files.confirm()
            while self._receipts:
                self._confirm_oldest()
            if in_doubt is None:
                return
        assert in_doubt is not None
        raise in_doubt.changed()

    def _read(self, path: Path, files: FileSet, progress: bool | Report | None) -> None:
        entries = _entries(catalogue.scan(path, files), self._dtype, self._per)
        self._require_memory(sum(entry.nbytes for entry in entries))
        for entry in entries:
            if entry.stored.verify is not None:
                entry.stored.verify(self._interrupt.check)
        with reporter(progress, self._path.name) as report:
            done, total = 0, sum(entry.stored.nbytes for entry in entries)

            def advance(nbytes: int) -> None:
                nonlocal done
                done += nbytes
                self._interrupt.check()
                report(done, total)

            advance(0)
            reader = Reader(self._threads, advance)
            # A worker's shared memory has few segments, and no huge pages.
            is_local = type(self._mailbox) is Mailbox
            limit = min(_BATCH_BYTES, self._mailbox.max_bytes) if is_local else 0
            for batch in _batches(entries, limit):
                self._take_batch(batch, reader)

    def _take_batch(self, batch: list[_Entry], reader: Reader) -> None:
        self._await_room(sum(entry.nbytes for entry in batch))
        specs = {name: spec for entry in batch for name, spec in entry.results.items()}
        staged = {name: self._mailbox.stage(spec) for name, spec in specs.items()}
        prefer_huge_pages(staged.values())
        for stored, results in batch:
            values, *scale = (staged[name] for name in results)
            if scale:
                reader.quantize(stored, values, scale[0])
            else:
                reader.convert(stored, values)
        for name, spec in specs.items():
            self._upload(name, spec, staged.pop(name))

    def _upload(self, name: str, spec: Spec, array: HostArray) -> None:
        plan = upload_plan(spec)
        self._await_room(plan.cost)
        self._tensors[name] = tensor = self._sender.create(plan, [array])
        receipt: Future[Any] = Future()
        self._receipts.append(receipt)
        self._mailbox.post(Inspect(receipt, storage_of(ref_of(tensor))))

    def _await_room(self, cost: int) -> None:
        """A load waits for its own uploads, so that it alone never overloads a session."""
        receipts = self._receipts
        while receipts and (receipts[0].done() or not self._mailbox.has_room(cost)):
            self._confirm_oldest()

    def _confirm_oldest(self) -> None:
        self._interrupt.wait(self._receipts[0])
        self._receipts.popleft().result()

    def _release(self, files: FileSet) -> None:
        end_threads(self._threads)  # First, because a thread may still be reading.
        files.close()

    def _abandon(self, files: FileSet, error: BaseException) -> None:
        """The caller has its error, so no later `sync` may raise one for these uploads."""
        for tensor in self._tensors.values():
            tensor.cancel()
        self._tensors.clear()
        while self._receipts:
            self._receipts[0].add_done_callback(lambda receipt: receipt.exception())
            self._receipts.popleft()
        self._release(files)
        clear_locals(error)  # The traceback must keep no tensor alive.

    def _require_memory(self, nbytes: int) -> None:
        if self._shortage(nbytes) is None:
            return
        # Tensors that were dropped are freed only in their turn.
        drained: Future[None] = Future()
        self._mailbox.post(Sync(drained))
        self._interrupt.wait(drained)
        drained.result()
        if shortage := self._shortage(nbytes):
            raise OutOfMemory(f"load: {self._path} needs {nbytes} bytes, but {shortage}")

    def _shortage(self, nbytes: int) -> str | None:
        own, slot = self._mailbox.memory, self._sender.slot
        budgets = [(self._mailbox.name, own.limit, own.own.nbytes)]
        if slot.memory.quota is not None:
            budgets.append((slot.name, slot.memory.quota.limit, slot.memory.nbytes))
        for owner, limit, held in budgets:
            if limit is not None and held + nbytes > limit:
                return f"{owner} holds {held} of its memory_limit of {limit}"
        return None
