"""Embedding of images from answers or ratings, and the staged search for its hyperparameters.

The joint fit sets coordinates = basis @ loadings + offset * free, and minimises the triplet loss + penalty *
(|loadings|² + |free|²). The basis holds the principal components of a kernel on the features, so the result is the MAP
estimate under a Gaussian process with noise. With an empty basis, it is a free embedding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from ..core import limits
from ..core.arrays import Blocks, Indices, Matrix, Vector
from ..core.serialization import Array, ArrayModel
from ..triplets import losses, optimizer, stress
from .folds import sample_group_representatives
from .judgments import Comparisons, Dissimilarities, ValidationScore
from .kernel_ridge import KernelMachine, KernelMachines, SupportBlock, compute_inverse_cholesky
from .kernels import compute_matern_kernel, compute_squared_distances
from .preprocessing import Scaler

Method = Literal["tste", "ste", "ckl", "gnmds"]
Scaling = Literal["metric", "non-metric"]

RelationalJudgments = Comparisons | Dissimilarities

_OBJECTIVE_TOLERANCE = 0.0005
_BLOCK_SUBSET_SIZES = (1, 2, 3, 5, 8, 13)

_KERNEL_SCALE = 0.5
_JITTER = 1e-3
_MAX_COMPONENTS = 512
_CURVATURE = 0.1
# t-STE's degrees of freedom are fixed, because varying them with the dimensions would change each penalty's effect.
_REFERENCE_DIMENSIONS = 4

_MAX_COARSE_LANDMARKS = 250
_UNSEEN_IMAGE_FRACTION = 0.15
_TARGET_JUDGMENT_COUNT = 20_000
_MAX_TUNING_JUDGMENTS = 150_000
_MAX_SPLITS = 3


class EmbeddingParams(ArrayModel):
    """One grid point of the embedding's hyperparameters."""

    method: Method | Scaling
    dimensions: int
    penalty: float = 0
    offset: float = 1
    blocks: tuple[str, ...] = ()
    """The feature blocks of a joint fit. If it is empty, the embedding is free."""
    rough: bool = False
    """Whether to use few landmarks, which is sufficient for ranking the blocks."""
    share: float = 1
    """The fraction of the judgments to fit on, for the learning curve."""

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the fields in `changes` replaced."""
        return self.model_copy(update=changes)

    def describe(self) -> dict[str, str]:
        """Return the parameters that apply to this fit, formatted for the report."""
        joint = {"offset": f"{self.offset:g}", "blocks": ", ".join(self.blocks)} if self.blocks else {}
        penalty = {"penalty": f"{self.penalty:g}"} if self.penalty else {}
        return {"method": self.method, "dimensions": str(self.dimensions)} | penalty | joint


Stage = Callable[[list[EmbeddingParams]], list[EmbeddingParams]]
"""Maps the previous stage's grid points, best first, to the grid points to evaluate next."""


class EmbeddingGrid(ArrayModel):
    """The hyperparameter grid: a recipe's `[embedding]` table. Ratings always use the two-step fit."""

    fit: Literal["joint", "two-step"] = "joint"
    methods: tuple[Method, ...] = Field(default=("tste", "ste", "ckl", "gnmds"), min_length=1)
    scalings: tuple[Scaling, ...] = Field(default=("metric", "non-metric"), min_length=1)
    dimensions: tuple[Annotated[int, Field(ge=1, le=limits.MAX_DIMENSIONS)], ...] = Field(
        default=(2, 3, 4, 6, 8, 12, 16, 20), min_length=1
    )
    penalties: tuple[Annotated[float, Field(gt=0, le=1e6)], ...] = Field(
        default=(0.03, 0.15, 0.7, 3, 15), min_length=1
    )
    offsets: tuple[Annotated[float, Field(ge=0, le=100)], ...] = Field(default=(0.5, 0.15, 1.5), min_length=1)
    """How far an anchor may lie from the position that its features predict, relative to the features' spread."""
    landmarks: int = Field(default=1000, ge=10, le=10_000)

    def build_stages(self, kind: str, blocks: list[str]) -> list[Stage]:
        """Return the stages for judgments of `kind`. Each varies one or two parameters of the best grid point."""
        median_dimensions = sorted(self.dimensions)[len(self.dimensions) // 2]

        def vary_dimensions(ranked: list[EmbeddingParams]) -> list[EmbeddingParams]:
            return [ranked[0].replace(dimensions=count) for count in sorted(self.dimensions)]

        if kind == "ratings":
            return [
                lambda _: vary_dimensions(
                    [EmbeddingParams(method=self.scalings[0], dimensions=median_dimensions)]
                ),
                lambda ranked: [ranked[0].replace(method=method) for method in self.scalings],
            ]
        start = EmbeddingParams(method=self.methods[0], dimensions=median_dimensions)

        def vary_methods(ranked: list[EmbeddingParams]) -> list[EmbeddingParams]:
            grid = product(self.methods, self.penalties)
            return [
                ranked[0].replace(method=method, penalty=penalty, rough=False) for method, penalty in grid
            ]

        if self.fit == "two-step":
            return [lambda _: vary_methods([start]), vary_dimensions]
        start = start.replace(blocks=tuple(blocks), offset=self.offsets[0], rough=True)
        return [
            lambda _: [start.replace(penalty=penalty) for penalty in self.penalties],
            lambda ranked: [ranked[0].replace(blocks=(block,)) for block in blocks],
            lambda ranked: [
                ranked[0].replace(blocks=tuple(params.blocks[0] for params in ranked[:count]))
                for count in sorted(
                    {min(count, len(blocks)) for count in (*_BLOCK_SUBSET_SIZES, len(blocks))}, reverse=True
                )
            ],
            vary_methods,
            lambda ranked: [
                ranked[0].replace(offset=offset, penalty=ranked[0].penalty * factor)
                for offset, factor in product(self.offsets, (1, 2, 0.5) if len(self.penalties) > 1 else (1,))
            ],
            vary_dimensions,
        ]


def rank_params(candidates: list[EmbeddingParams], objectives: list[float]) -> list[EmbeddingParams]:
    """Sort `candidates` by descending objective. Those within a tolerance of the best keep their original order."""
    threshold = max(objectives) - _OBJECTIVE_TOLERANCE
    return [
        candidates[index]
        for index in sorted(range(len(objectives)), key=lambda index: -min(objectives[index], threshold))
    ]


@dataclass(frozen=True)
class KernelBasis:
    """Kernel principal components, fitted on the training rows only. `values` (n, components) covers all rows."""

    support: dict[str, SupportBlock]
    projection: Matrix
    centre: Vector
    values: Matrix

    @classmethod
    def fit(cls, blocks: Blocks, training: Vector, groups: Indices, landmark_count: int) -> Self:
        """Fit the basis on the rows in the mask `training`, with at most one landmark from each of `groups`."""
        rows = np.flatnonzero(training)[sample_group_representatives(groups[training], landmark_count)]
        support, squared = {}, np.zeros((len(training), len(rows)), np.float32)
        for name, block in blocks.items():
            support[name] = SupportBlock(rows=block[rows], scaler=Scaler.fit_block(block[training]))
            scaled = support[name].scaler.transform(block, np.float32)
            squared += compute_squared_distances(scaled, scaled[rows])
        gram = compute_matern_kernel(squared, _KERNEL_SCALE / len(blocks))
        whitening = compute_inverse_cholesky(gram[rows].astype(float), _JITTER).T.astype(np.float32)
        centre = gram[training].mean(axis=0)
        gram -= centre
        features = gram @ whitening
        eigenvalues, axes = np.linalg.eigh((features[training].T @ features[training]).astype(float))
        eigenvalues, axes = eigenvalues[-_MAX_COMPONENTS:], axes[:, -_MAX_COMPONENTS:]
        axes /= np.sqrt(max(eigenvalues.sum() / training.sum(), 1e-6))
        return cls(support, whitening @ axes, centre, features @ axes.astype(np.float32))

    def build_predictor(self, loadings: Matrix) -> KernelMachines:
        """Return the kernel machine that maps an image's blocks to its basis values @ `loadings`."""
        dual, weights = (
            self.projection @ loadings,
            dict.fromkeys(self.support, _KERNEL_SCALE / len(self.support)),
        )
        return KernelMachines(
            support=self.support,
            machines=[KernelMachine(weights=weights, dual=dual, intercept=-self.centre @ dual)],
        )


def fit_joint(
    basis: Matrix, triplets: Comparisons, params: EmbeddingParams, exact: bool
) -> tuple[Matrix, Matrix]:
    """Return the loadings (components, d) and the offsets (n, d) of the joint fit on `basis` (n, components).

    An image that is in no triplet has a zero offset. `exact` selects a tighter tolerance and more iterations.
    """

    (image_count, component_count), penalty = basis.shape, params.penalty
    loss, parameter = (
        losses.LOSSES[params.method],
        losses.get_default_loss_parameter(params.method, _REFERENCE_DIMENSIONS),
    )
    # Each variable is scaled by its approximate inverse root curvature, which cuts the iterations severalfold.
    data_curvature = (
        _CURVATURE * np.bincount(triplets.rows.ravel(), triplets.weights.repeat(3), image_count) / 3
    )
    scale = (np.r_[data_curvature @ np.square(basis), data_curvature * params.offset**2] + penalty)[
        :, None
    ] ** -0.5

    def objective(variables: Matrix) -> tuple[float, Matrix]:
        values = variables * scale
        points = (
            basis @ values[:component_count].astype(np.float32) + params.offset * values[component_count:]
        )
        value, point_gradient = loss(points, triplets.rows, triplets.weights, parameter)
        gradient = np.concatenate(
            [basis.T @ point_gradient.astype(np.float32), params.offset * point_gradient]
        )
        return value + penalty * np.square(values).sum(), (gradient + 2 * penalty * values) * scale

    start = np.random.default_rng(0).normal(0, 0.3, (component_count + image_count, params.dimensions))
    start[component_count:][data_curvature == 0] = 0
    values = optimizer.minimize_objective(objective, start, *((300, 1e-6) if exact else (80, 2e-4))) * scale
    return values[:component_count], params.offset * values[component_count:]


class EmbeddingResult(ArrayModel):
    """The positions (n, d) that one fit gives the images."""

    positions: Array
    absent: Array
    """The mask of the images that are in none of the fit's judgments."""
    predicted: Array | None = None
    """For a joint fit, each image's position as predicted from its features alone."""
    predictor: KernelMachines | None = None


class Embedder:
    """Fits embeddings without the images in the mask `held_out`, and without any judgment that includes one."""

    def __init__(
        self,
        judgments: RelationalJudgments,
        blocks: Blocks,
        groups: Indices,
        held_out: Vector,
        max_landmarks: int,
        copies: Indices | None = None,
    ) -> None:
        self._judgments, self._groups, self._held_out = judgments, groups, held_out
        self._training = judgments.exclude_images(held_out)

        @lru_cache(maxsize=1)
        def get_basis(names: tuple[str, ...], is_coarse: bool) -> KernelBasis:
            landmark_count = min(max_landmarks, _MAX_COARSE_LANDMARKS) if is_coarse else max_landmarks
            return KernelBasis.fit(
                {name: blocks[name] for name in names},
                ~held_out,
                groups if copies is None else copies,
                landmark_count,
            )

        self._get_basis = get_basis

    def embed(self, params: EmbeddingParams) -> EmbeddingResult:
        """Fit `params` on all training judgments. A joint fit has a predictor only if no image is held out."""
        positions, loadings = self._fit(self._training, params, exact=True)
        absent = ~self._training.get_judged_mask(len(positions))
        if not params.blocks:
            return EmbeddingResult(positions=positions, absent=absent)
        basis = self._get_basis(params.blocks, params.rough)
        predictor = None if self._held_out.any() else basis.build_predictor(loadings)
        return EmbeddingResult(
            positions=positions, absent=absent, predicted=basis.values @ loadings, predictor=predictor
        )

    def validate(self, params: EmbeddingParams) -> ValidationScore:
        """Score `params` on validation splits of the training judgments, and a joint fit also on unseen images."""
        judgment_count, scores = len(self._training.rows), []
        for seed in range(min(_MAX_SPLITS, 1 + _TARGET_JUDGMENT_COUNT // (judgment_count + 1))):
            rng = np.random.default_rng(seed)
            unseen = (rng.random(len(self._groups)) < (_UNSEEN_IMAGE_FRACTION if params.blocks else 0))[
                self._groups
            ]
            judgments = self._training.subsample(_MAX_TUNING_JUDGMENTS / (judgment_count + 1))
            training, validation = judgments.exclude_images(unseen).split_validation(self._groups, rng)
            positions = self._fit(training, params)[0]
            if not params.blocks:
                validation = validation.exclude_images(~training.get_judged_mask(len(unseen)))
            scores += [
                validation.score_positions(positions),
                judgments.select_testing(unseen).score_positions(positions),
            ]
        return ValidationScore.average(scores)

    def score_held_out(self, params: EmbeddingParams) -> ValidationScore:
        """Score a joint fit of `params` on the held-out images. The result must not be used for model selection."""
        return (
            self._judgments.select_representative()
            .select_testing(self._held_out)
            .score_positions(self._fit(self._training, params)[0])
        )

    def _fit(
        self, judgments: RelationalJudgments, params: EmbeddingParams, exact: bool = False
    ) -> tuple[Matrix, Matrix]:
        """Return the positions (n, d) and the loadings (components, d)."""
        judgments, image_count = judgments.subsample(params.share), len(self._groups)
        basis = (
            self._get_basis(params.blocks, params.rough).values
            if params.blocks
            else np.zeros((image_count, 0), np.float32)
        )
        loadings = np.zeros((basis.shape[1], params.dimensions))
        if not len(judgments.rows):
            return np.zeros((image_count, params.dimensions)), loadings
        if isinstance(judgments, Dissimilarities):
            metric = params.method == "metric"
            return stress.embed_ratings(
                judgments.rows, judgments.values, judgments.weights, image_count, params.dimensions, metric, 0
            ), loadings
        loadings, offsets = fit_joint(basis, judgments, params, exact)
        return basis @ loadings.astype(np.float32) + offsets, loadings
