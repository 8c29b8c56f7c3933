"""Process-wide state: thread limits, module preloading, and whether Kinspace owns the process or is a library in it."""

from types import ModuleType

_is_dedicated = False

SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    (
        "OMP_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "MKL_NUM_THREADS",
        "VECLIB_MAXIMUM_THREADS",
        "OPENCV_FOR_THREADS_NUM",
    ),
    "1",
)
"""Environment variables that limit numerical libraries to one thread, so results do not depend on the core count."""


def mark_process_dedicated() -> None:
    """Permit changes to other libraries' global settings. Kinspace's entry points call this first."""
    global _is_dedicated
    _is_dedicated = True


def is_process_dedicated() -> bool:
    """Return True if the process belongs to Kinspace, and False in a program that imports it as a library."""
    return _is_dedicated


def preload_modules(*modules: ModuleType) -> None:
    """Load deferred `modules` now, so that no later request or forked child has to wait for them."""
    for module in modules:
        getattr(module, "__file__", None)
