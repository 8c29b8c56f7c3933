"""Encoders of local descriptors (bag of visual words, VLAD, Fisher vectors), and the blocks that learners read.

An encoder fits a codebook on the training images, and uses it to aggregate an image's descriptors into one vector.
"""

import warnings
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

import numpy as np
import scipy
from pydantic import Field

from ..core.arrays import DESCRIPTOR_HEADER_LENGTH, Blocks, Matrix, Tensor, Vector, get_base_name
from ..core.errors import InputError
from ..core.serialization import Array, ArrayModel
from .kernels import compute_squared_distances
from .preprocessing import apply_signed_power

Codebook = dict[str, Array]

_BATCH_SIZE = 16
_SAMPLES_PER_WORD = 200

_VARIANCE_FLOOR = 1e-3


class Encoder(ArrayModel):
    """The base class of encoders. Its fields are the keys of a recipe's `[[encoders]]` table."""

    name: str = Field(pattern=r"^[\w.-]+$", max_length=64)
    block: str
    words: int = Field(default=10, ge=2, le=4096)
    pca: int = Field(default=0, ge=0, le=1024)
    """The number of the descriptors' principal components to keep. 0 disables PCA."""
    levels: int = Field(default=1, ge=1, le=3)
    """The number of spatial pyramid levels: the whole image, then 2 × 2 cells, then 4 × 4."""
    power: float = Field(default=1, gt=0, le=1)
    l2: bool = False

    @abstractmethod
    def fit_clusters(self, sample: Matrix) -> Codebook:
        """Cluster the descriptors in `sample` (n, width), and return the codebook."""

    @abstractmethod
    def aggregate(self, codebook: Codebook, descriptors: Tensor, weights: Tensor) -> Tensor:
        """Return the unnormalised encodings (images, regions, length), which are linear in `weights`.

        `descriptors` is (images, descriptors, width), and `weights` is (images, regions, descriptors).
        """

    def fit_codebook(self, block: Tensor) -> Codebook:
        """Fit a codebook on a seeded sample of the descriptors in `block` (images, descriptors, PLACE + width)."""
        image_indices, descriptor_indices = np.nonzero(block[..., DESCRIPTOR_HEADER_LENGTH - 1] > 0)
        rows = np.random.default_rng(0).permutation(len(image_indices))[
            : _SAMPLES_PER_WORD * max(self.words, 25)
        ]
        sample = block[image_indices[rows], descriptor_indices[rows], DESCRIPTOR_HEADER_LENGTH:].astype(
            np.float32
        )
        if len(sample) < 2:
            sample = np.zeros((2, sample.shape[1]), np.float32)
        if not self.pca:
            return self.fit_clusters(sample)
        axes = np.linalg.eigh(np.cov(sample, rowvar=False))[1][:, ::-1][:, : self.pca]
        return self.fit_clusters(sample @ axes) | {"axes": axes}

    def project_descriptors(self, codebook: Codebook, block: Tensor) -> Tensor:
        """Return the descriptors of `block` after any PCA, as `aggregate` takes them.

        Double precision makes the nearest word independent of the batch.
        """
        values = block[..., DESCRIPTOR_HEADER_LENGTH:].astype(float)
        return values @ codebook["axes"] if self.pca else values

    def encode(self, codebook: Codebook, block: Tensor) -> Matrix:
        """Return the encodings (images, length) of `block`. An image without descriptors is encoded as zeros."""
        batches = []
        for start in range(0, len(block), _BATCH_SIZE):
            batch = block[start : start + _BATCH_SIZE]
            weights = batch[..., DESCRIPTOR_HEADER_LENGTH - 1].astype(float)
            weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-12)
            regions = np.stack([weights * cell for cell in self._iter_pyramid_weights(batch)], axis=1)
            sums = self.aggregate(codebook, self.project_descriptors(codebook, batch), regions)
            batches.append(self.normalise(sums.reshape(len(batch), -1)).astype(np.float32))
        return np.concatenate(batches)

    def normalise(self, vectors: Matrix) -> Matrix:
        """Apply the power and L2 normalisations to `vectors` (n, length)."""
        vectors = apply_signed_power(vectors, self.power, vectors.dtype)
        return (
            vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
            if self.l2
            else vectors
        )

    def _iter_pyramid_weights(self, block: Tensor) -> Iterator[Matrix]:
        """Yield each cell's mask times its level's weight in the pyramid match kernel. The weights sum to 1."""
        for level in range(self.levels):
            side = 2**level
            column, row = (np.minimum((block[..., axis] * side).astype(int), side - 1) for axis in (0, 1))
            for cell in range(side * side):
                yield (row * side + column == cell) * 2.0 ** (max(level, 1) - self.levels)


class _KMeansEncoder(Encoder):
    """An encoder whose words are k-means centres."""

    softness: float = Field(default=0, ge=0, le=100)
    """The variance of the Gaussian soft assignment, as a multiple of a word's variance. 0 is hard assignment."""

    def fit_clusters(self, sample: Matrix) -> Codebook:
        """Return the k-means centres of `sample`, and the mean squared distance to the nearest centre."""
        from sklearn.cluster import KMeans
        from sklearn.exceptions import ConvergenceWarning

        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            kmeans = KMeans(min(self.words, len(sample)), max_iter=20, random_state=0).fit(sample)
        return {
            "centres": kmeans.cluster_centers_,
            "variance": np.array([(kmeans.inertia_ or 0) / len(sample) + 1e-12]),
        }

    def compute_assignments(self, codebook: Codebook, descriptors: Tensor) -> Tensor:
        """Return each descriptor's assignment to the words: (images, descriptors, words)."""
        centres = codebook["centres"].astype(float)
        squared = compute_squared_distances(descriptors.reshape(-1, centres.shape[1]), centres)
        if self.softness:
            assignments = scipy.special.softmax(squared / (-2 * self.softness * codebook["variance"]), axis=1)
        else:
            assignments = np.zeros_like(squared)
            assignments[np.arange(len(assignments)), squared.argmin(axis=1)] = 1
        return assignments.reshape(*descriptors.shape[:2], -1)


class BagOfWords(_KMeansEncoder):
    """The bag of visual words: the fraction of the descriptors that is assigned to each word."""

    kind: Literal["words"] = "words"

    def aggregate(self, codebook: Codebook, descriptors: Tensor, weights: Tensor) -> Tensor:
        """Return each region's histogram of words."""
        return weights @ self.compute_assignments(codebook, descriptors)


class Vlad(_KMeansEncoder):
    """VLAD: for each word, the sum of the residuals of its descriptors."""

    kind: Literal["vlad"] = "vlad"
    power: float = Field(default=0.5, gt=0, le=1)
    l2: bool = True

    def aggregate(self, codebook: Codebook, descriptors: Tensor, weights: Tensor) -> Tensor:
        """Return each region's summed residuals, concatenated over the words."""
        counts, (first_moments,) = compute_word_moments(
            self.compute_assignments(codebook, descriptors), weights, descriptors
        )
        return (first_moments - counts * codebook["centres"]).reshape(*weights.shape[:2], -1)


def compute_word_moments(
    assignments: Tensor, weights: Tensor, *arrays: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Return each word's total weight (images, regions, words, 1), and its weighted sum of each of `arrays`."""
    weighted = weights[:, :, None, :] * assignments.swapaxes(1, 2)[:, None]
    return weighted.sum(axis=3, keepdims=True), [weighted @ array[:, None] for array in arrays]


class Fisher(Encoder):
    """Fisher vectors: the gradient of the log likelihood in the means and deviations of a Gaussian mixture."""

    kind: Literal["fisher"] = "fisher"
    power: float = Field(default=0.5, gt=0, le=1)
    l2: bool = True

    def fit_clusters(self, sample: Matrix) -> Codebook:
        """Return the priors, means and variances of a diagonal Gaussian mixture fitted on `sample`."""
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.mixture import GaussianMixture

        floor = _VARIANCE_FLOOR * float(sample.var(axis=0).mean()) + 1e-9
        mixture: Any = GaussianMixture(
            min(self.words, len(sample)), covariance_type="diag", reg_covar=floor, max_iter=10, random_state=0
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            mixture.fit(sample.astype(float))
        return {"priors": mixture.weights_, "means": mixture.means_, "variances": mixture.covariances_}

    def aggregate(self, codebook: Codebook, descriptors: Tensor, weights: Tensor) -> Tensor:
        """Return each region's Fisher-normalised gradients, concatenated over the words."""
        priors, means, variances = (codebook[name] for name in ("priors", "means", "variances"))
        squares = np.square(descriptors)
        constant = np.log(priors) - (np.log(variances) + means**2 / variances).sum(axis=1) / 2
        posteriors = scipy.special.softmax(
            descriptors @ (means / variances).T - squares @ (0.5 / variances).T + constant, axis=2
        )
        counts, (first_moments, second_moments) = compute_word_moments(
            posteriors, weights, descriptors, squares
        )
        mean_gradient = (first_moments - counts * means) / np.sqrt(variances)
        deviation_gradient = (
            (second_moments - 2 * means * first_moments + counts * means**2) / variances - counts
        ) / np.sqrt(2)
        # Without a floor on the priors, a rare word would dominate the vector.
        scale = np.maximum(priors, 0.1 / len(priors))[:, None] ** -0.5
        return (scale * np.concatenate([mean_gradient, deviation_gradient], axis=3)).reshape(
            *weights.shape[:2], -1
        )


AnyEncoder = Annotated[BagOfWords | Vlad | Fisher, Field(discriminator="kind")]


class BlockSource(ArrayModel):
    """An input block of a learner: the extracted block `block`, optionally passed through `encoder`."""

    block: str
    encoder: AnyEncoder | None = None
    codebook: dict[str, Array] = {}

    def fit(self, blocks: Blocks, training: Vector) -> BlockSource:
        """Return a copy with the encoder's codebook fitted on the rows in the mask `training`."""
        codebook = self.encoder.fit_codebook(blocks[self.block][training]) if self.encoder else {}
        return self.model_copy(update={"codebook": codebook})

    def transform(self, blocks: Blocks) -> Matrix:
        """Return the input block (images, length), computed from the extracted `blocks`."""
        return self.encoder.encode(self.codebook, blocks[self.block]) if self.encoder else blocks[self.block]


def build_block_sources(
    is_local: Mapping[str, bool], encoders: Sequence[AnyEncoder]
) -> dict[str, BlockSource]:
    """Return every available input block by name. `is_local` says which extracted blocks hold local descriptors."""
    sources = {
        name: BlockSource(block=name) for name, has_descriptors in is_local.items() if not has_descriptors
    }
    for encoder in encoders:
        if encoder.name in map(get_base_name, is_local):
            raise InputError(
                f'the encoder "{encoder.name}" has the name of an extracted block. Rename the encoder.'
            )
        for block in match_block_names(
            encoder.block, [name for name, has_descriptors in is_local.items() if has_descriptors]
        ):
            name = (
                encoder.name
                + encoder.format_parameters(("name", "block"))
                + block.removeprefix(get_base_name(block))
            )
            sources[name] = BlockSource(block=block, encoder=encoder)
    return sources


def match_block_names(pattern: str, names: Sequence[str]) -> list[str]:
    """Return the `names` whose base name matches a glob such as `dinov2.*.class`, or whose full name is `pattern`.

    Raise `InputError` if there is none.
    """
    matches = [name for name in names if name == pattern or fnmatchcase(get_base_name(name), pattern)]
    if not matches:
        available = ", ".join(dict.fromkeys(map(get_base_name, names))) or "none"
        raise InputError(
            f'the recipe reads the block "{pattern}", but its features give no such block. '
            f"The available blocks are: {available}."
        )
    return matches


def select_first_variants(names: Sequence[str]) -> list[str]:
    """Return the first of `names` for each base name, in their original order."""
    first_variants = {get_base_name(name): name for name in reversed(names)}
    return [name for name in names if first_variants[get_base_name(name)] == name]
