"""Tells einops about Tensor, whether it is imported before the first session opens or after.

einops finds its back ends among the subclasses of one class, and has no entry point.
"""

import sys
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from tensact.sender import BaseTensor

_MODULE = "einops._backends"


def _define_backend(backends: Any) -> None:
    class TensactBackend(backends.NumpyBackend):  # type: ignore[misc]
        framework_name = "tensact"

        def is_appropriate_type(self, tensor: object) -> bool:
            return isinstance(tensor, BaseTensor)

        def to_numpy(self, x: Any) -> Any:
            return x.get()

    backends.TensactBackend = TensactBackend  # A class knows its subclasses only weakly.


class _AfterImport:
    """Stands first in `sys.meta_path`, and passes on every module but the one."""

    @staticmethod
    def find_spec(name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_define(module: ModuleType) -> None:
                execute(module)
                _define_backend(module)

            loader.exec_module = execute_and_define
        return spec


@cache
def offer_to_einops() -> None:
    if hasattr(backends := sys.modules.get(_MODULE), "NumpyBackend"):
        _define_backend(backends)
    else:
        sys.meta_path.insert(0, _AfterImport)
