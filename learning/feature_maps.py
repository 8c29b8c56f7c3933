"""Explicit feature maps that approximate additive homogeneous kernels (Vedaldi and Zisserman, 2012).

Such a kernel is sqrt(ab) times a function of log(a / b), whose spectrum is sampled at a few frequencies.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np

from ..core.arrays import Matrix, Vector
from .kernels import validate_histograms

FeatureMapName = Literal["none", "chi2", "intersection", "jensen-shannon"]

_SPECTRA: dict[str, tuple[Callable[[Vector], Vector], Callable[[int], float]]] = {
    "chi2": (lambda w: 1 / np.cosh(np.pi * w), lambda order: 5.86 * order**0.5 + 3.65),
    "intersection": (lambda w: 2 / np.pi / (1 + 4 * w**2), lambda order: 2.38 * np.log(order + 0.8) + 5.6),
    "jensen-shannon": (
        lambda w: 1 / np.log(2) / np.cosh(np.pi * w) / (1 + 4 * w**2),
        lambda order: 6.64 * order**0.5 + 7.24,
    ),
}
"""Each kernel's spectrum as a function of the frequency, and its period as a function of the order."""


def mapped(histograms: Matrix, kernel: FeatureMapName, order: int) -> Matrix:
    """Return the feature map (n, (2 * order + 1) * bins) of `histograms` (n, bins), or them unchanged for "none"."""
    if kernel == "none":
        return histograms
    spectrum, period = _SPECTRA[kernel]
    frequencies = 2 * np.pi / period(order) * np.arange(order + 1)
    weights = spectrum(frequencies) * np.minimum(np.arange(order + 1) + 1, 2)
    amplitudes = np.sqrt(weights * frequencies[1])
    values = validate_histograms(histograms).astype(np.float32)
    roots, logs = np.sqrt(values), np.log(np.maximum(values, 1e-30))
    parts = [roots * float(amplitudes[0])]
    for frequency, amplitude in zip(frequencies[1:].tolist(), amplitudes[1:].tolist(), strict=True):
        parts += [amplitude * roots * wave(frequency * logs) for wave in (np.cos, np.sin)]
    return np.concatenate(parts, axis=1, dtype=histograms.dtype)
