"""Kinspace learns a human similarity space from a few judged images, and places every new image in it.

This module is the entry point of the command line and of Python programs, and the only one that defers imports.
The rest of the project imports at the top of each file. For the packages in `_DEFERRED_PACKAGES`, the form
`from ..package import module` binds a proxy that loads the module at its first attribute access, so that
`kinspace status` does not load the libraries that only training needs. `from ..package.module import name` loads at once.
"""

import sys
import threading
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

_EXPORTS = {
    "Client": "client.client",
    "ImageDecoder": "formats.images.estimators",
    "ImageFeatures": "features.estimators",
    "KinspaceError": "core.errors",
    "StackedKernelRidge": "learning.estimators",
}
__all__ = ["Client", "ImageDecoder", "ImageFeatures", "KinspaceError", "StackedKernelRidge"]

if TYPE_CHECKING:
    from ..client.client import Client
    from ..core.errors import KinspaceError
    from ..features.estimators import ImageFeatures
    from ..formats.images.estimators import ImageDecoder
    from ..learning.estimators import StackedKernelRidge

_DEFERRED_PACKAGES = (
    "api",
    "cli",
    "client",
    "core",
    "core.schemas",
    "db",
    "db.search",
    "features",
    "features.networks",
    "formats",
    "formats.images",
    "formats.judgments",
    "formats.tables",
    "learning",
    "models",
    "reports",
    "scheduler",
    "scheduler.planning",
    "service",
    "service.imports",
    "service.search",
    "service.studies",
    "storage",
    "triplets",
    "worker",
)
# Two threads that import SciPy through different modules at the same time can deadlock.
_IMPORT_LOCK = threading.RLock()


class _DeferredModule:
    """Forwards attribute access to the module `name`, which it imports at the first access."""

    __slots__ = ("_module", "_name")

    def __init__(self, name: str) -> None:
        object.__setattr__(self, "_name", name)
        object.__setattr__(self, "_module", None)

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._module or self._load_module(), attribute)

    def __setattr__(self, attribute: str, value: Any) -> None:
        setattr(self._load_module(), attribute, value)

    def __delattr__(self, attribute: str) -> None:
        delattr(self._load_module(), attribute)

    def _load_module(self) -> ModuleType:
        with _IMPORT_LOCK:
            module = import_module(self._name)
        object.__setattr__(self, "_module", module)
        return module


def _defer_submodules(package: ModuleType) -> None:
    get_export: Callable[[str], Any] | None = vars(package).get("__getattr__")

    def get_submodule(name: str) -> Any:
        full_name = f"{package.__name__}.{name}"
        if name.isidentifier() and (full_name in sys.modules or find_spec(full_name)):
            return _DeferredModule(full_name)
        if get_export is None:
            raise AttributeError(f"module {package.__name__!r} has no attribute {name!r}")
        return get_export(name)

    vars(package)["__getattr__"] = get_submodule


for _package in _DEFERRED_PACKAGES:
    _defer_submodules(import_module(f"{__name__}.{_package}"))


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
