"""Array type aliases and operations on feature blocks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[Any]
Matrix = NDArray[Any]
Tensor = NDArray[Any]
Indices = NDArray[Any]
Blocks = Mapping[str, Matrix]
"""Features by block name: (n_images, length), or (n_images, n_descriptors, DESCRIPTOR_HEADER_LENGTH + length)."""

DESCRIPTOR_HEADER_LENGTH = 3
"""A local descriptor is preceded by its x and y, from 0 to 1, and its weight. Rows of weight 0 are padding."""


DECODED_SIDE = 224
"""The area of an image that extractors receive is at most that of a square with this side, in pixels."""


def get_base_name(block: str) -> str:
    """Return the name of `block` without its parameters: `chg` for `chg(bins=3)`."""
    return block.partition("(")[0]


def pool_block(block: Tensor) -> Matrix:
    """Return `block` as (n_images, length). Local descriptors are reduced to their weighted mean."""
    if block.ndim == 2:
        return block
    weights = block[..., DESCRIPTOR_HEADER_LENGTH - 1].astype(np.float32)
    sums = np.einsum("ip,ipl->il", weights, block[..., DESCRIPTOR_HEADER_LENGTH:], dtype=np.float32)
    return sums / np.maximum(weights.sum(axis=1, keepdims=True), 1e-6)


def take_rows(blocks: Blocks, rows: Indices | slice) -> dict[str, Matrix]:
    """Return every block restricted to the images at `rows`."""
    return {name: block[rows] for name, block in blocks.items()}


def count_block_rows(blocks: Blocks) -> int:
    """Return the number of images in `blocks`."""
    return len(next(iter(blocks.values())))


def stack_blocks(images: Sequence[Mapping[str, Vector]]) -> dict[str, Matrix]:
    """Stack the blocks of single `images` along a new first axis, giving one array per block name."""
    return {name: np.stack([image[name] for image in images]) for name in images[0]}


class LazyRowSubset(Mapping[str, Matrix]):
    """A lazy `take_rows`: a block's rows are copied only when that block is accessed."""

    def __init__(self, blocks: Blocks, rows: Indices | slice) -> None:
        self._blocks, self._rows = blocks, rows

    def __getitem__(self, name: str) -> Matrix:
        return self._blocks[name][self._rows]

    def __iter__(self) -> Iterator[str]:
        return iter(self._blocks)

    def __len__(self) -> int:
        return len(self._blocks)
