"""A copy of a kernel that can run, in which every captured value is as it was recorded."""

from typing import Any

from tensact.backends.kernels import capture_kinds as kinds
from tensact.backends.kernels.capture_kinds import ABSENT, Contents, Keyed, Whole
from tensact.backends.kernels.captures import Captures, Record
from tensact.backends.kernels.registry import KernelDefinition


class Replica:
    def __init__(self, captures: Captures) -> None:
        self._records = captures.records
        # By the id of the original.
        self._copies: dict[int, Any] = {}
        # Each changeable copy, with the contents that it started with.
        self._given: list[tuple[Record, Any, Contents]] = []
        for record in captures.changeable:
            if (copy := self._copy_of(record.original)) is not record.original:
                self._fill(record, copy)
        self.kernel: KernelDefinition = self._copy_of(captures.kernel)

    def _copy_of(self, value: Any) -> Any:
        if id(value) not in self._copies:
            record = self._records.get(id(value))
            if record is None or record.written.is_whole:
                return value
            fixed = [self._copy_of(part) for part in record.fixed]
            self._copies[id(value)] = record.kind.blank(value, fixed, record.contents)
        return self._copies[id(value)]

    def _fill(self, record: Record, copy: Any) -> None:
        original, kind, _, contents, written = record
        kind.fill(copy, contents, self._copy_of)
        if written.keys and isinstance(kind, Keyed):
            now = dict(zip(*kind.read(original, contents[0]), strict=True))
            for key in written.keys.copy():
                if (
                    kind is kinds.GLOBALS and key not in now
                ):  # A global that only another kernel uses.
                    continue
                kind.put(copy, self._copy_of(key), now.get(key, ABSENT))
        given = contents if kind is kinds.ARRAY else kind.read(copy, contents[0])
        self._given.append((record, copy, given))

    def write_back(self) -> None:
        """Do to the originals what the kernel has done to their copies."""
        changed = [
            (x, copy, given) for x, copy, given in self._given if not x.kind.holds(copy, given)
        ]
        if not changed:
            return
        originals = {id(copy): self._records[key].original for key, copy in self._copies.items()}

        def original_of(value: Any) -> Any:
            return originals.get(id(value), value)

        for (original, kind, _, _, written), copy, given in changed:
            if isinstance(kind, Whole):
                kind.merge(original, given, copy, original_of)
                written.is_whole = True
            elif isinstance(kind, Keyed):
                before = dict(zip(*given, strict=True))
                after = dict(zip(*kind.read(copy, given[0]), strict=True))
                for key in before | after:
                    if (part := after.get(key, ABSENT)) is not before.get(key, ABSENT):
                        kind.put(original, original_of(key), original_of(part))
                        written.keys.add(original_of(key))

    def release(self) -> None:
        """Break the cycle between functions and their globals, so that the copies are freed now."""
        for record, copy, _ in self._given:
            if record.kind is kinds.GLOBALS:
                copy.reset()
