"""Embeddings from triplet comparisons and pairwise ratings. They take and return arrays.

The estimators are imported on first use, so that importing the losses does not import scikit-learn.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["CKL", "GNMDS", "MDS", "STE", "TSTE"]

if TYPE_CHECKING:
    from .estimators import CKL, GNMDS, MDS, STE, TSTE


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.estimators"), name)


def __dir__() -> list[str]:
    return __all__
