"""`check_backend`: runs the named cases, and reports what passed, failed or is lacking."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tensact.backends.interface.backend import ProvidesSessions
from tensact.backends.interface.session import BackendSession
from tensact.tensors.dtypes import DType, resolve_dtype
from tensact.tensors.errors import InvalidArgument, Unsupported
from tensact.testing.conformance import (
    contraction_trials,
    elementwise_trials,
    lookup_trials,
    reduction_trials,
    sparse_trials,
    structure_trials,
    transformer_trials,
    window_trials,
)
from tensact.testing.conformance.contract import SCOPE_CHECKS, STORAGE_CHECKS
from tensact.testing.conformance.report import ConformanceError, ConformanceReport
from tensact.testing.conformance.samples import ALL
from tensact.testing.conformance.trial import Departure, Trial, Trials, run_trial

_TRIALS: dict[str, Trials] = {
    **structure_trials.TRIALS,
    **elementwise_trials.TRIALS,
    **reduction_trials.TRIALS,
    **lookup_trials.TRIALS,
    **contraction_trials.TRIALS,
    **window_trials.TRIALS,
    **transformer_trials.TRIALS,
    **sparse_trials.TRIALS,
}
BACKEND_CASES: tuple[str, ...] = ("scope", *STORAGE_CHECKS, "any_op", *_TRIALS)

# A function that describes a call, and one that makes it.
_Check: TypeAlias = tuple[Callable[[], str], Callable[[], None]]


def check_backend(
    backend: ProvidesSessions | BackendSession,
    /,
    *cases: str,
    dtypes: Iterable[DTypeLike] | None = None,
) -> ConformanceReport:
    """Hold a back end, or one of its sessions, to the contract and to NumPy's answers.

    Runs the named `BACKEND_CASES`, or all, in `dtypes`, or in all. Raises `ConformanceError` if
    any fails. What raises `Unsupported` is reported as lacking, and does not fail.
    """
    __tracebackhide__ = True  # pytest then shows the account, and not this function.
    if isinstance(backend, type) or not (
        isinstance(backend, BackendSession) or hasattr(backend, "with_backend_session")
    ):
        raise InvalidArgument(
            f"check_backend: expected an instance of a back end or BackendSession, not {backend!r}"
        )
    for case in cases:
        if case not in BACKEND_CASES:
            raise InvalidArgument(f"check_backend: {case!r} is not among BACKEND_CASES")
    chosen = _chosen(dtypes)
    outcomes = {case: _run_case(backend, case, chosen) for case in cases or BACKEND_CASES}
    report = ConformanceReport(
        type(backend).__name__,
        tuple(case for case, each in outcomes.items() if each.passes and not each.failures),
        {case: tuple(each.lacking) for case, each in outcomes.items() if each.lacking},
        {case: tuple(each.failures) for case, each in outcomes.items() if each.failures},
    )
    if report.failed:
        raise ConformanceError(report)
    return report


def _chosen(dtypes: Iterable[DTypeLike] | None) -> list[DType]:
    dtypes = ALL if dtypes is None else dtypes
    listed = list(dtypes) if isinstance(dtypes, Iterable) and not isinstance(dtypes, str) else []
    if not listed:
        raise InvalidArgument(f"check_backend: dtypes must list one dtype or more, not {dtypes!r}")
    return [resolve_dtype("check_backend", dtype) for dtype in listed]


class _Outcome:
    def __init__(self) -> None:
        self.is_entered = False
        self.passes = 0
        self.lacking: dict[str, None] = {}  # An ordered set.
        self.failures: list[str] = []

    def attempt(self, describe: Callable[[], str], call: Callable[[], object]) -> None:
        try:
            call()
        except Unsupported as error:
            self.lacking[str(error)] = None
        except Departure as error:
            self.failures.append(f"{describe()}: {error}")
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            self.failures.append(
                f"{describe()}: raised {error!r} at {frame.filename}:{frame.lineno}"
            )
        else:
            self.passes += 1


def _run_case(
    backend: ProvidesSessions | BackendSession, case: str, dtypes: list[DType]
) -> _Outcome:
    outcome, entry = _Outcome(), _Outcome()

    def inside(session: BackendSession) -> None:
        outcome.is_entered = True
        with np.errstate(all="ignore"):  # The samples overflow on purpose.
            for check in _checks(session, case, dtypes):
                outcome.attempt(*check)
                if case == "any_op" and (outcome.passes or outcome.failures):
                    # Whether it is right is the business of that op's own case.
                    outcome.passes, outcome.lacking, outcome.failures = 1, {}, []
                    return

    if isinstance(backend, BackendSession):
        if case == "scope":
            outcome.lacking["scope: only a back end has one, and this is a session"] = None
        else:
            inside(backend)
    elif case == "scope":
        for check in SCOPE_CHECKS:
            entry.attempt(lambda: "with_backend_session", partial(check, backend))
        outcome.passes = entry.passes
    else:
        entry.attempt(lambda: "with_backend_session", partial(backend.with_backend_session, inside))
        if entry.passes and not outcome.is_entered:
            outcome.failures.append("with_backend_session: did not run fn")
    outcome.failures += [*entry.failures, *entry.lacking]
    if case in ("upload", "download", "any_op") and not (outcome.passes or outcome.failures):
        needed = "at least one op" if case == "any_op" else f"{case} in at least one dtype"
        outcome.failures.append(f"a back end must provide {needed}")
    elif not (outcome.passes or outcome.failures or outcome.lacking):
        outcome.lacking[f"{case}: takes none of {', '.join(map(str, dtypes))}"] = None
    return outcome


def _checks(session: BackendSession, case: str, dtypes: list[DType]) -> Iterator[_Check]:
    for dtype in dtypes:
        if case in STORAGE_CHECKS:
            for x in structure_trials.operands(dtype, (3, 4), (), (0, 2), (60,)):
                describe = partial(Trial(None, x).describe, case)
                yield describe, partial(STORAGE_CHECKS[case], session, x)
            continue
        for name in _TRIALS if case == "any_op" else [case]:
            for trial in _TRIALS[name](dtype):
                yield partial(trial.describe, name), partial(run_trial, session, name, trial)
                if case == "any_op":
                    break
