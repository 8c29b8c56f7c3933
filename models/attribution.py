"""Features of image regions, and occlusion heat maps that attribute a model's output to an image's cells."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..core.arrays import DESCRIPTOR_HEADER_LENGTH, Blocks, Matrix, Tensor, Vector
from ..core.errors import ConflictError
from ..core.serialization import ArrayModel
from ..features.dense import DenseExtractor
from ..features.extractor import Loaded
from ..features.image import CellFeatures, Picture, resample_regions
from ..learning.codemaps import Codemap, find_best_box, get_cell_indices
from ..learning.encoders import BlockSource
from .extractor_spec import ExtractorSpec

_DEFAULT_CELL_COUNT = 256
_MAX_CELLS = 320


class RegionFeatures:
    """The features of one picture, extracted once, from which the blocks of any region are computed.

    `regions` is (regions, rows, columns): weights from 0 to 1 on any lattice over the image. A block that cannot be
    localised has the whole image's value in every region.
    """

    def __init__(
        self, picture: Picture, extractors: Iterable[tuple[ExtractorSpec, Loaded]], imported_blocks: Blocks
    ) -> None:
        """Run `extractors` on `picture`. `imported_blocks` are its imported features, each (1, length)."""
        self.picture = picture
        self.blocks = dict(imported_blocks)
        """The whole image's blocks, at their stored precision."""
        self._cells: list[CellFeatures] = []
        self._lattices: dict[str, tuple[int, int]] = {}
        for spec, loaded in extractors:
            cells = loaded.cells(picture) if loaded.cells else None
            self.blocks |= spec.deserialize_blocks(
                [spec.serialize_blocks(cells.blocks if cells else loaded.extract(picture))]
            )
            self._cells += [cells] if cells else []
            lattice = (
                spec.extractor.compute_lattice_shape(picture)
                if isinstance(spec.extractor, DenseExtractor)
                else picture.compute_grid_shape(_DEFAULT_CELL_COUNT)
            )
            self._lattices |= {name: lattice for name, shape in spec.shapes.items() if len(shape) == 2}

    @property
    def lattice(self) -> tuple[int, int]:
        """The (rows, columns) of the extractors' coarsest lattice. A finer one would only subdivide its cells."""
        lattices = [*(cells.weights.shape for cells in self._cells), *self._lattices.values()]
        rows, columns = min(lattices, key=lambda shape: shape[0] * shape[1])
        return (
            (rows, columns)
            if rows * columns <= _MAX_CELLS
            else self.picture.compute_grid_shape(_DEFAULT_CELL_COUNT)
        )

    def list_global_blocks(self, block_names: Sequence[str]) -> list[str]:
        """Return the `block_names` that cannot be localised. Raise `ConflictError` if that is all of them."""
        local_names = {*self._pool_cells(np.ones((1, 1, 1))), *self._lattices}
        global_names = sorted(set(block_names) - local_names)
        if local_names.isdisjoint(block_names):
            raise ConflictError(
                f"the model reads only blocks that describe the image as a whole ({', '.join(global_names)}), "
                "so it cannot score a region. Train a recipe with patch tokens or local descriptors, such as default."
            )
        return global_names

    def compute_region_blocks(self, region: Matrix) -> dict[str, Tensor]:
        """Return the blocks of `region` (rows, columns) as one image's. Descriptors are weighted by its coverage."""
        blocks = self.blocks | self._pool_cells(region[None])
        for name, lattice in self._lattices.items():
            blocks[name] = block = blocks[name].astype(float)
            block[0, :, DESCRIPTOR_HEADER_LENGTH - 1] *= resample_regions(region, lattice).ravel()[
                get_cell_indices(block[0], lattice)
            ]
        return blocks

    def encode_regions[B: ArrayModel](self, model: B, regions: Tensor) -> tuple[B, dict[str, Matrix]]:
        """Return a copy of `model` that reads pre-encoded blocks, and those blocks for `regions`, from codemaps."""
        blocks = {
            name: np.broadcast_to(block, (len(regions), *block.shape[1:]))
            for name, block in self.blocks.items()
        } | self._pool_cells(regions)

        def bypass_encoders(node: object) -> object:
            if isinstance(node, BlockSource) and node.encoder:
                codemap = Codemap.of(
                    node.encoder, node.codebook, self.blocks[node.block][0], regions.shape[1:]
                )
                name = f"{node.block} #{len(blocks)}"
                blocks[name] = codemap.encode(regions)
                return BlockSource(block=name)
            if isinstance(node, ArrayModel):
                return (
                    node.model_copy(update={name: bypass_encoders(child) for name, child in node})
                    if _has_encoder(node)
                    else node
                )
            if isinstance(node, dict):
                return {key: bypass_encoders(child) for key, child in node.items()}
            return [bypass_encoders(child) for child in node] if isinstance(node, list) else node

        return bypass_encoders(model), blocks  # pyright: ignore[reportReturnType]

    def _pool_cells(self, regions: Tensor) -> dict[str, Matrix]:
        """Return the blocks that are pooled from per-cell features, with one row per region."""
        return {
            name: block for cells in self._cells for name, block in cells.pool_over_regions(regions).items()
        }


def _has_encoder(node: object) -> bool:
    """Return True if `node` contains an encoder. A node without one is not copied, so it keeps its cached values."""
    if isinstance(node, BlockSource):
        return node.encoder is not None
    if isinstance(node, ArrayModel):
        return any(_has_encoder(child) for _, child in node)
    return any(
        map(_has_encoder, node.values() if isinstance(node, dict) else node if isinstance(node, list) else ())
    )


@dataclass(frozen=True)
class Attribution:
    """A model's output `value` for an image, each cell's contribution to it, and the box with the largest sum."""

    value: float
    cells: Matrix
    """(rows, columns): `value` minus the output for the image without that cell."""
    box: tuple[slice, slice]


def compute_attribution[B: ArrayModel](
    features: RegionFeatures, model: B, score: Callable[[B, Blocks], Vector]
) -> Attribution:
    """Occlude each cell in turn, and measure the change in `score`, which returns one number per image."""
    rows, columns = features.lattice
    # The first region is the whole image, so that it has the same rounding error as the others.
    regions = 1 - np.eye(rows * columns + 1, rows * columns, -1).reshape(-1, rows, columns)
    values = score(*features.encode_regions(model, regions))
    contributions = (values[0] - values[1:]).reshape(rows, columns)
    return Attribution(float(score(model, features.blocks)[0]), contributions, find_best_box(contributions))
