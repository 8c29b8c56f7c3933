"""The Numba decorator for this package's inner loops."""

from collections.abc import Callable
from typing import Any

from numba import njit


def jit_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` on its first call, single-threaded and without the GIL, and cache the result on disk.

    Numba invalidates the cache only when the function's own file changes, so a compiled function must not call one from
    another file.
    """
    try:
        return njit(cache=True, nogil=True, error_model="numpy")(function)
    except RuntimeError:
        # Numba raises if neither the package directory nor the user's cache directory is writable.
        return njit(nogil=True, error_model="numpy")(function)
