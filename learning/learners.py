"""The block ridge learner, and the unions of the learner types that a recipe can name."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from ..core.arrays import Blocks, Indices, Matrix
from .folds import sample_group_representatives
from .kernel_ridge import (
    KernelMachine,
    KernelMachines,
    SupportBlock,
    fit_kernel_weights,
    select_best_per_dimension,
    solve_exact_ridge,
    solve_nystroem_ridge,
)
from .kernels import compute_matern_kernel, compute_squared_distances
from .model_selection import FitResult, GridSearch, Learner, TunedLearner
from .preprocessing import Scaler

MIX_METHOD = "mix"
_BLOCK_SCALE = 0.3
_BLOCK_LANDMARKS = 500
_BATCH_SIZE = 1000
_NOISE_MULTIPLIERS = (0.25, 1, 4)


class BlockRidge(Learner):
    """Kernel ridge regression on each block, and on a weighted mix of all blocks."""

    kind: Literal["block-ridge"] = "block-ridge"
    blocks: tuple[str, ...] = Field(default=("*",), min_length=1)
    penalties: tuple[Annotated[float, Field(ge=1e-3, le=1e6)], ...] = Field(default=(0.1,), min_length=1)
    """The penalties to try for each block. The mix tries multiples of its fitted noise."""
    landmarks: int = Field(default=2000, ge=10, le=10_000)
    """The maximum number of support rows. With more anchors, new images are compared with a sample of this size."""

    def fit(
        self, blocks: Blocks, targets: Matrix, groups: Indices, copies: Indices | None = None
    ) -> FitResult:
        """Fit one method per block and one for the mix, with exact leave-one-group-out predictions."""
        n, copies = len(targets), groups if copies is None else copies
        scaler = Scaler.fit_targets(targets)
        scaled_targets = scaler.transform(targets)
        is_exact = n <= self.landmarks
        landmarks, block_landmarks = (
            (slice(None), slice(None)) if is_exact else self._select_landmarks(copies)
        )
        # A sample is enough to fit the few weights. It excludes copies, which would bias the noise towards 0.
        sample = sample_group_representatives(copies, min(max(400, n // 4), 1000))
        support, sample_distances = {}, np.empty((len(blocks), len(sample), len(sample)), np.float32)
        for (name, block), distances in zip(blocks.items(), sample_distances, strict=True):
            support[name] = SupportBlock(rows=block[landmarks], scaler=Scaler.fit_block(block))
            scaled = support[name].scaler.transform(block[sample], np.float32)
            distances[:] = compute_squared_distances(scaled, scaled)
        weights, noise = fit_kernel_weights(sample_distances, scaled_targets[sample])
        mix_weights, machines, predictions = dict(zip(blocks, weights.tolist(), strict=True)), [], []

        def add_machine(
            gram: Matrix, columns: Indices | slice, weights: dict[str, float], penalties: list[float]
        ) -> None:
            if isinstance(columns, slice):
                solutions = solve_exact_ridge(gram, scaled_targets, groups, penalties)
            else:
                solutions = solve_nystroem_ridge(gram, columns, scaled_targets, groups, penalties)
            best, _ = select_best_per_dimension(solutions, scaled_targets)
            dual, intercept = best.dual * scaler.spread, scaler.inverse_transform(best.intercept)
            machines.append(KernelMachine(weights=weights, dual=dual, intercept=intercept))
            predictions.append(scaler.inverse_transform(best.left_out))

        mixed = np.zeros((n, len(np.arange(n)[landmarks])), np.float32)
        gram, batch_size = (
            np.empty((n, len(np.arange(n)[block_landmarks])), np.float32),
            n if is_exact else _BATCH_SIZE,
        )
        for name, block in blocks.items():
            scaled = support[name].scaler.transform(block, np.float32)
            columns = scaled[landmarks]
            for rows in (slice(start, start + batch_size) for start in range(0, n, batch_size)):
                squared = compute_squared_distances(scaled[rows], columns)
                gram[rows] = compute_matern_kernel(squared[:, : gram.shape[1]], _BLOCK_SCALE)
                squared *= mix_weights[name]
                mixed[rows] += squared
            add_machine(gram, block_landmarks, {name: _BLOCK_SCALE}, list(self.penalties))
        mixed = mixed.astype(float) if is_exact else mixed
        for start in range(0, n, batch_size):
            mixed[start : start + batch_size] = compute_matern_kernel(mixed[start : start + batch_size])
        add_machine(mixed, landmarks, mix_weights, [noise * multiplier for multiplier in _NOISE_MULTIPLIERS])
        predictor = KernelMachines(support=support, machines=machines)
        return FitResult(
            methods=[*blocks, MIX_METHOD], predictions=np.array(predictions), predictor=predictor
        )

    def _select_landmarks(self, copies: Indices) -> tuple[Indices, Indices]:
        """Return the landmarks of the mix, and the prefix of them that each single block uses."""
        block_landmarks = sample_group_representatives(
            copies, min(self.landmarks, max(self.landmarks // 4, _BLOCK_LANDMARKS))
        )
        return np.r_[
            block_landmarks,
            np.setdiff1d(sample_group_representatives(copies, self.landmarks), block_landmarks),
        ], block_landmarks


AnyLearner = Annotated[BlockRidge | GridSearch, Field(discriminator="kind")]
FittableLearner = Annotated[BlockRidge | TunedLearner, Field(discriminator="kind")]
