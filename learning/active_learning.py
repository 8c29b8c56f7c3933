"""Selection of questions by information gain, as in crowd kernel learning (Tamuz et al., 2011).

A probe's position is uncertain. A question is informative if its answer depends on that uncertainty, not on noise.
"""

from typing import Annotated, Self

import numpy as np
from scipy.special import entr, expit, softmax

from ..core.arrays import Indices, Matrix, Vector
from ..core.serialization import Array, ArrayModel, stored_as
from ..triplets import embedding
from .kernels import compute_squared_distances

_DIMENSIONS = 6
_DEGREES_OF_FREEDOM = 5.0
_SAMPLE_COUNT = 16
_CANDIDATE_COUNT = 16
_TRIAD_COUNT = 100
_INVERSE_TEMPERATURE = 3
_SAMPLING_TEMPERATURE = 3


class EmbeddingPosterior(ArrayModel):
    """A t-STE embedding with a Gaussian posterior around each position (the Laplace approximation)."""

    positions: Array
    covariance_factors: Annotated[Array, stored_as("roots")]
    """(n, d, d): the Cholesky factors of the posterior covariances."""
    anchor_counts: Annotated[Array, stored_as("mentions")]
    """(n,): the number of answers in which each image is the anchor."""

    @classmethod
    def fit(cls, triplets: Indices, weights: Vector, image_count: int, answer_count: int) -> Self:
        """Fit the posterior to `triplets` (t, 3) and `weights` (t,), which come from `answer_count` answers."""

        penalty = embedding.compute_default_penalty("tste", triplets, weights) / 2
        shape, solver_options = (image_count, _DIMENSIONS), {"max_iter": 30, "tolerance": 1e-4, "seed": 0}
        positions = embedding.embed_triplets(
            triplets, weights, shape, "tste", _DEGREES_OF_FREEDOM, penalty=penalty, **solver_options
        )
        near, far = (positions[triplets[:, 0]] - positions[triplets[:, column]] for column in (1, 2))
        near_squared, far_squared = (np.square(offsets).sum(axis=1, keepdims=True) for offsets in (near, far))
        probability = expit(
            _compute_negative_log_kernel(far_squared) - _compute_negative_log_kernel(near_squared)
        )
        gradients = (_DEGREES_OF_FREEDOM + 1) * (
            near / (_DEGREES_OF_FREEDOM + near_squared) - far / (_DEGREES_OF_FREEDOM + far_squared)
        )
        gradients *= np.sqrt(weights[:, None] * probability * (1 - probability))
        information = np.tile(np.eye(_DIMENSIONS), (image_count, 1, 1))
        for row, column in np.ndindex(_DIMENSIONS, _DIMENSIONS):
            information[:, row, column] += np.bincount(
                triplets[:, 0], gradients[:, row] * gradients[:, column], image_count
            )
        triplets_per_answer = max(len(triplets) / (2 * answer_count), 1)
        answer_counts = np.bincount(triplets[:, 0], weights, image_count) / triplets_per_answer
        return cls(
            positions=positions,
            anchor_counts=answer_counts,
            covariance_factors=np.linalg.cholesky(np.linalg.inv(information)),
        )

    def select_question(self, pool: Indices, shown_count: int, rng: np.random.Generator) -> list[int]:
        """Return `shown_count` indices from `pool`: three for an odd-one-out question, else a probe and its options."""
        # Images with fewer answers are sampled with a higher probability.
        sampling_weights = (
            np.exp((self.anchor_counts[pool].min() - self.anchor_counts[pool]) / _SAMPLING_TEMPERATURE) + 1e-9
        )
        sampling_weights /= sampling_weights.sum()
        if shown_count == 3:
            return self._select_triad(
                rng.choice(pool, min(_CANDIDATE_COUNT, len(pool)), False, sampling_weights), rng
            )
        probe = rng.choice(pool, p=sampling_weights)
        candidates = rng.permutation(pool[pool != probe])[: _CANDIDATE_COUNT + 2 * shown_count]
        samples = (
            self.positions[probe]
            + rng.normal(size=(_SAMPLE_COUNT, _DIMENSIONS)) @ self.covariance_factors[probe].T
        )
        negative_log_kernel = _compute_negative_log_kernel(
            compute_squared_distances(samples, self.positions[candidates])
        )
        probabilities = expit(negative_log_kernel[:, :, None] - negative_log_kernel[:, None, :])
        gains = _compute_binary_entropy(probabilities.mean(axis=0)) - _compute_binary_entropy(
            probabilities
        ).mean(axis=0)
        np.fill_diagonal(gains, -np.inf)
        options = list(divmod(int(gains.argmax()), len(candidates)))
        while len(options) < shown_count - 1:
            options.append(int(gains[options].sum(axis=0).argmax()))
        return [int(probe), *rng.permutation(candidates[options]).tolist()]

    def _select_triad(self, candidates: Indices, rng: np.random.Generator) -> list[int]:
        """Return the triad with the highest information gain among random triads of `candidates`."""
        noise = rng.normal(size=(_SAMPLE_COUNT, len(candidates), _DIMENSIONS))
        samples = self.positions[candidates] + np.einsum(
            "cij,scj->sci", self.covariance_factors[candidates], noise
        )
        negative_log_kernel = _compute_negative_log_kernel(
            np.square(samples[:, :, None] - samples[:, None]).sum(axis=3)
        )
        triads = rng.random((_TRIAD_COUNT, len(candidates))).argsort(axis=1)[:, :3]
        probabilities = softmax(
            -_INVERSE_TEMPERATURE * negative_log_kernel[:, triads[:, [1, 0, 0]], triads[:, [2, 2, 1]]], axis=2
        )
        gains = entr(probabilities.mean(axis=0)).sum(axis=1) - entr(probabilities).sum(axis=2).mean(axis=0)
        return candidates[triads[gains.argmax()]].tolist()


def select_diverse_rows(vectors: Matrix, count: int) -> Indices:
    """Return the indices of up to `count` rows of `vectors`, chosen by k-means++ seeding, which skips duplicates."""
    from sklearn.cluster import kmeans_plusplus

    return np.unique(kmeans_plusplus(vectors, min(count, len(vectors)), random_state=0)[1])


def _compute_negative_log_kernel(squared: Matrix) -> Matrix:
    """Return the negative log of the Student-t kernel of the squared distances, up to a constant."""
    return (_DEGREES_OF_FREEDOM + 1) / 2 * np.log(_DEGREES_OF_FREEDOM + squared)


def _compute_binary_entropy(probabilities: Matrix) -> Matrix:
    return entr(probabilities) + entr(1 - probabilities)
