"""Codemaps (Li et al., 2013): each cell of a lattice is encoded once, and a region's encoding is a sum over cells."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ..core.arrays import DESCRIPTOR_HEADER_LENGTH, Indices, Matrix, Tensor, Vector
from ..core.errors import InputError
from .encoders import Codebook, Encoder

_EPSILON = 1e-12


@dataclass(frozen=True)
class Codemap:
    """The per-cell encodings of one image. `regions` is (regions, rows, columns): each cell's weight, from 0 to 1."""

    encoder: Encoder
    codes: Matrix
    """(cells, length): each cell's encoding, before normalisation."""
    masses: Vector
    """(cells,): the total weight of each cell's descriptors."""

    @classmethod
    def of(cls, encoder: Encoder, codebook: Codebook, block: Matrix, lattice: tuple[int, int]) -> Self:
        """Encode each cell of `lattice` (rows, columns). A descriptor belongs to the cell that contains its centre.

        `block` is one image's (descriptors, PLACE + length).
        """
        cells = _group_by_cell(block[block[:, DESCRIPTOR_HEADER_LENGTH - 1] > 0], lattice)
        unnormalised = encoder.model_copy(update={"power": 1, "l2": False})
        return cls(
            encoder,
            unnormalised.encode(codebook, cells).astype(float),
            cells[..., DESCRIPTOR_HEADER_LENGTH - 1].sum(axis=1),
        )

    def through(self, feature_map: Callable[[Matrix], Matrix]) -> Self:
        """Return a codemap with nonlinear kernel pooling: `feature_map` is applied to each cell before the sum.

        It replaces the encoder's power normalisation. The dot product of two regions is then the weighted sum of the
        map's kernel over all pairs of their cells.
        """
        encoder = self.encoder.model_copy(update={"power": 1})
        return replace(self, encoder=encoder, codes=feature_map(self.codes))

    def encode(self, regions: Tensor) -> Matrix:
        """Return the encoder's output (regions, length) for the descriptors in each region."""
        return self.encoder.normalise(self._compute_cell_weights(regions) @ self.codes)

    def scores(self, regions: Tensor, weights: Matrix) -> Matrix:
        """Return `encode(regions) @ weights` for `weights` (length, scores), at a per-region cost independent of
        length.

        Raise `InputError` unless the encoder's `power` is 1.
        """
        if self.encoder.power != 1:
            raise InputError(
                f"scores needs an encoder with power = 1, not {self.encoder.power:g}, because power normalisation "
                "is not additive over cells. Use `encode`, or call `through` first."
            )
        cell_weights = self._compute_cell_weights(regions)
        scores = cell_weights @ (self.codes @ weights)
        if not self.encoder.l2:
            return scores
        squared_norms = np.einsum("rc,rc->r", cell_weights @ self._cell_gram, cell_weights)
        return scores / np.sqrt(np.maximum(squared_norms, _EPSILON**2))[:, None]

    @cached_property
    def _cell_gram(self) -> Matrix:
        return self.codes @ self.codes.T

    def _compute_cell_weights(self, regions: Tensor) -> Matrix:
        masses = regions.reshape(len(regions), -1) * self.masses
        return masses / np.maximum(masses.sum(axis=1, keepdims=True), _EPSILON)


def get_cell_indices(block: Matrix, lattice: tuple[int, int]) -> Indices:
    """Return the row-major index of the cell of `lattice` that contains each descriptor of `block`."""
    row, column = (block[:, 1::-1].astype(float) * lattice).astype(int).T
    return row.clip(0, lattice[0] - 1) * lattice[1] + column.clip(0, lattice[1] - 1)


def _group_by_cell(block: Matrix, lattice: tuple[int, int]) -> Tensor:
    """Return the descriptors as a zero-padded block (cells, descriptors, width), with each cell as one image."""
    cells = get_cell_indices(block, lattice)
    order = np.argsort(cells, kind="stable")
    cells = cells[order]
    ranks = np.arange(len(cells)) - np.searchsorted(cells, cells)
    grouped = np.zeros((lattice[0] * lattice[1], ranks.max(initial=0) + 1, block.shape[1]))
    grouped[cells, ranks] = block[order]
    return grouped


def find_best_box(scores: Matrix) -> tuple[slice, slice]:
    """Return the row and column slices of the box of `scores` with the largest sum. Ties go to the smallest box."""
    # Uniform background scores 0 up to rounding error, and must stay outside the box.
    scores = scores - 1e-6 * (np.abs(scores).max() or 1)
    integral_image = np.pad(scores.cumsum(axis=0).cumsum(axis=1), ((1, 0), (1, 0)))
    (tops, bottoms), (lefts, rights) = (np.triu_indices(side, 1) for side in integral_image.shape)
    bands = integral_image[bottoms] - integral_image[tops]
    band, span = divmod(int((bands[:, rights] - bands[:, lefts]).argmax()), len(lefts))
    return slice(int(tops[band]), int(bottoms[band])), slice(int(lefts[span]), int(rights[span]))
