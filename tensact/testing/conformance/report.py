"""The report that `check_backend` gives."""

from collections.abc import Mapping
from dataclasses import dataclass
from textwrap import indent

from tensact.testing.counts import counted

_SHOWN = 3


@dataclass(frozen=True)
class ConformanceReport:
    """A case can both pass and lack something, such as a dtype or `out=`. It prints in full."""

    backend: str
    # The cases in which something ran, and nothing failed.
    passed: tuple[str, ...]
    # By case: each distinct message of `Unsupported`.
    lacking: Mapping[str, tuple[str, ...]]
    # By case: each call that went wrong, and how.
    failed: Mapping[str, tuple[str, ...]]

    def __str__(self) -> str:
        missing = [case for case in self.lacking if case not in (*self.passed, *self.failed)]
        lines = [
            f"{self.backend}: {counted(len(self.passed), 'case')} passed, "
            f"{len(self.failed)} failed, {len(missing)} lacking"
        ]
        for case, failures in self.failed.items():
            lines += [f"FAILED {case}", *_some(failures)]
        for case, reasons in self.lacking.items():
            if case not in missing:
                lines += [f"Lacking in part: {case}", *_some(reasons)]
        return "\n".join([*lines, f"Lacking: {', '.join(missing)}"] if missing else lines)


def _some(entries: tuple[str, ...]) -> list[str]:
    more = [f"and {len(entries) - _SHOWN} more"] if len(entries) > _SHOWN else []
    return [indent(entry, "  ") for entry in (*entries[:_SHOWN], *more)]


class ConformanceError(AssertionError):
    """A back end failed a case. `report` has every failure."""

    def __init__(self, report: ConformanceReport) -> None:
        super().__init__(report)
        self.report = report
