"""Pairwise distances, the kernels that a recipe can name, and fast evaluation of the intersection kernel."""

from collections.abc import Callable
from functools import cached_property
from typing import Literal, Self

import numpy as np
import scipy
from pydantic import Field

from ..core.arrays import Matrix
from ..core.errors import InputError
from ..core.serialization import Array, ArrayModel

ADDITIVE_KERNELS = ("linear", "intersection", "chi2")
HISTOGRAM_KERNELS = ("intersection", "chi2", "gaussian-chi2", "gaussian-emd")

_KNOT_COUNT = 64


def compute_squared_distances(rows: Matrix, others: Matrix) -> Matrix:
    """Return the squared Euclidean distances (len(rows), len(others)), in the precision of the inputs."""
    distances = rows @ others.T
    distances *= -2
    distances += np.einsum("ij,ij->i", rows, rows)[:, None]
    distances += np.einsum("ij,ij->i", others, others)
    return np.maximum(distances, 0, out=distances)


def compute_matern_kernel(squared: Matrix, scale: float = 1) -> Matrix:
    """Return the Matérn-3/2 kernel (1 + r) exp(-r), where r² = 3 * scale * squared."""
    r = np.multiply(squared, 3 * scale)
    np.sqrt(r, out=r)
    decay = np.negative(r)
    np.exp(decay, out=decay)
    r += 1
    r *= decay
    return r


class PairwiseCache:
    """Pairwise quantities (len(rows), len(others)), cached so that several kernels can share them."""

    def __init__(self, rows: Matrix, others: Matrix) -> None:
        self.rows, self.others = rows, others

    @cached_property
    def dot_products(self) -> Matrix:
        """The dot products."""
        return np.asarray(self.rows @ self.others.T, float)

    @cached_property
    def squared_euclidean(self) -> Matrix:
        """The squared Euclidean distances."""
        row_norms, other_norms = (
            np.einsum("ij,ij->i", matrix, matrix, dtype=float) for matrix in (self.rows, self.others)
        )
        return np.maximum(row_norms[:, None] + other_norms - 2 * self.dot_products, 0)

    @cached_property
    def chi2(self) -> Matrix:
        """The χ² distances: the sum over bins of (a - b)² / (a + b)."""
        from sklearn.metrics.pairwise import additive_chi2_kernel

        return -additive_chi2_kernel(*self._histograms)

    @cached_property
    def manhattan(self) -> Matrix:
        """The L1 distances."""
        return scipy.spatial.distance.cdist(*self._histograms, "cityblock")

    @cached_property
    def earth_movers(self) -> Matrix:
        """The Earth Mover's distances between ordered histograms of equal mass, whose bins span a length of 1."""
        rows, others = (histograms.cumsum(axis=1) for histograms in self._histograms)
        return scipy.spatial.distance.cdist(rows, others, "cityblock") / rows.shape[1]

    @property
    def mass_sums(self) -> Matrix:
        """The total mass of each pair of histograms."""
        return self.rows.sum(axis=1)[:, None] + self.others.sum(axis=1)

    @property
    def _histograms(self) -> tuple[Matrix, Matrix]:
        return validate_histograms(self.rows), validate_histograms(self.others)


def validate_histograms(values: Matrix) -> Matrix:
    """Return `values` as float64. Raise `InputError` if any is negative."""
    if values.min(initial=0) < 0:
        raise InputError(
            "a histogram kernel or map got negative values. Give it blocks of histograms, "
            'scaling = "histogram" and no pca.'
        )
    return np.asarray(values, float)


class Kernel(ArrayModel):
    """A kernel and its parameters. Inputs have a mean squared distance of 1, so one `gamma` suits any feature."""

    kernel: Literal[
        "rbf", "linear", "polynomial", "intersection", "chi2", "gaussian-chi2", "gaussian-emd"
    ] = "rbf"
    gamma: float = Field(default=1, gt=0, le=1e4)
    degree: int = Field(default=2, ge=1, le=10)

    def compute_gram(self, pairs: PairwiseCache) -> Matrix:
        """Return the Gram matrix between `pairs.rows` and `pairs.others`."""
        return _KERNELS[self.kernel](self, pairs)


_KERNELS: dict[str, Callable[[Kernel, PairwiseCache], Matrix]] = {
    "rbf": lambda kernel, pairs: np.exp(-kernel.gamma * pairs.squared_euclidean),
    "linear": lambda kernel, pairs: pairs.dot_products,
    "polynomial": lambda kernel, pairs: (kernel.gamma * pairs.dot_products + 1) ** kernel.degree,
    "intersection": lambda kernel, pairs: (pairs.mass_sums - pairs.manhattan) / 2,
    "chi2": lambda kernel, pairs: (pairs.mass_sums - pairs.chi2) / 2,
    "gaussian-chi2": lambda kernel, pairs: np.exp(-kernel.gamma * pairs.chi2),
    "gaussian-emd": lambda kernel, pairs: np.exp(-kernel.gamma * pairs.earth_movers),
}


class IntersectionTables(ArrayModel):
    """Lookup tables that evaluate an intersection kernel machine at a cost independent of its support size.

    sum_i dual_i * sum_j min(x_j, s_ij) is a sum of one piecewise linear function per bin, with breakpoints at the
    support's values (Maji et al., 2013). Each function is stored at up to 64 of them, which is exact if the bin has no
    more.
    """

    knots: Array
    """(bins, knots), ascending from 0."""
    values: Array
    """(bins, knots, d)"""

    @classmethod
    def build(cls, support: Matrix, dual: Matrix) -> Self:
        """Build the tables for `support` (m, bins) and `dual` (m, d)."""
        knots, values = [], []
        for column in support.T:
            breakpoints = np.unique(np.r_[0, column])
            knots.append(breakpoints[np.linspace(0, len(breakpoints) - 1, _KNOT_COUNT).round().astype(int)])
            values.append(np.minimum(knots[-1][:, None], column) @ dual)
        return cls(knots=np.array(knots), values=np.array(values))

    def evaluate(self, inputs: Matrix) -> Matrix:
        """Return the machine's output (n, d) for `inputs` (n, bins), without the intercept."""
        (n, bins), knot_count = inputs.shape, self.knots.shape[1]
        insertion_indices = np.column_stack(
            [
                np.searchsorted(knots, column, "right")
                for knots, column in zip(self.knots, inputs.T, strict=True)
            ]
        )
        left = np.clip(insertion_indices - 1, 0, knot_count - 2) + knot_count * np.arange(bins)
        low, high = self.knots.ravel()[left], self.knots.ravel()[left + 1]
        fractions = np.clip((inputs - low) / np.where(high > low, high - low, 1), 0, 1)
        interpolation = (
            np.c_[1 - fractions, fractions].ravel(),
            np.c_[left, left + 1].ravel(),
            2 * bins * np.arange(n + 1),
        )
        return scipy.sparse.csr_array(interpolation, shape=(n, bins * knot_count)) @ self.values.reshape(
            bins * knot_count, -1
        )
