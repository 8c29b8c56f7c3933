"""Kernel ridge regression with an unpenalised intercept, and its exact leave-one-group-out predictions.

It minimises |targets - gram @ dual - intercept|² + penalty * dual' @ gram @ dual for each column of targets. The
blocks' weights in the mixed kernel maximise the marginal likelihood of a Gaussian process.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from ..core.arrays import Blocks, Indices, Matrix, Tensor, Vector, count_block_rows
from ..core.errors import InputError
from ..core.serialization import Array, ArrayModel
from .kernels import compute_matern_kernel, compute_squared_distances
from .preprocessing import Scaler

_JITTER = 1e-4
_BATCH_SIZE = 2000

_PRIOR_LOG_SCALE = np.log(0.2)
_PRIOR_LOG_NOISE = np.log(0.03)


@dataclass(frozen=True)
class RidgeSolution:
    """The kernel ridge solution for one penalty."""

    dual: Matrix
    """(support, d)"""
    intercept: Vector
    left_out: Matrix
    """(n, d): each row's prediction by a fit without its group."""


def compute_inverse_cholesky(matrix: Matrix, shift: float) -> Matrix:
    """Return the lower triangular F with F' F = (matrix + shift * I)^-1, in the precision of `matrix`."""
    shifted = matrix.copy().T
    shifted[np.diag_indices(len(matrix))] += shift
    cholesky, invert = get_lapack_funcs(("potrf", "trtri"), (shifted,))
    factor, status = cholesky(shifted, lower=True, overwrite_a=True)
    if status:
        raise np.linalg.LinAlgError("the kernel is not positive definite")
    return invert(factor, lower=True, overwrite_c=True)[0]


def solve_exact_ridge(
    gram: Matrix, targets: Matrix, groups: Indices, penalties: Sequence[float]
) -> list[RidgeSolution]:
    """Return one solution for each of `penalties`. `gram` is (n, n), `targets` is (n, d) and `groups` is (n,)."""
    solutions = []
    for penalty in penalties:
        factor = compute_inverse_cholesky(gram, penalty).T
        solved = factor @ (factor.T @ np.c_[targets, np.ones(len(gram))].astype(gram.dtype))
        ones = solved[:, -1].astype(float)
        intercept = ones @ targets / ones.sum()
        dual = solved[:, :-1] - np.outer(ones, intercept)
        left_out = np.empty_like(targets)
        for rows in _iter_group_batches(groups):
            block = _compute_group_blocks(factor[rows.ravel()], rows)
            block -= ones[rows][:, :, None] * ones[rows][:, None, :] / ones.sum()
            left_out[rows] = targets[rows] - _solve_blocks(block, dual[rows])
        solutions.append(RidgeSolution(dual, intercept, left_out))
    return solutions


def solve_nystroem_ridge(
    gram: Matrix, landmarks: Indices, targets: Matrix, groups: Indices, penalties: Sequence[float]
) -> list[RidgeSolution]:
    """Return one solution for each of `penalties`, with the dual restricted to the rows `landmarks` (Nyström).

    `gram` is (n, m), between all rows and the landmarks. It is overwritten, and no other array of its size is
    allocated.
    """
    whitening = compute_inverse_cholesky(gram[landmarks].astype(float), _JITTER).astype(gram.dtype)
    features = _multiply_by_transpose(gram, whitening)
    centre = features.mean(axis=0, dtype=float).astype(gram.dtype)
    features -= centre
    scatter = (features.T @ features).astype(float)
    mean = targets.mean(axis=0)
    moments = features.T @ (targets - mean).astype(gram.dtype)
    solutions = []
    for penalty in penalties:
        factor = compute_inverse_cholesky(scatter, penalty)
        weights, factor = factor.T @ (factor @ moments), factor.astype(gram.dtype)
        residuals = targets - mean - features @ weights.astype(gram.dtype)
        left_out = np.empty_like(targets)
        for rows in _iter_group_batches(groups):
            block = _compute_group_blocks(_multiply_by_transpose(features[rows.ravel()], factor), rows)
            unexplained = np.eye(rows.shape[1]) - block - 1 / len(gram)
            left_out[rows] = targets[rows] - _solve_blocks(unexplained, residuals[rows])
        solutions.append(RidgeSolution(whitening.T @ weights, mean - centre @ weights, left_out))
    return solutions


def select_best_per_dimension(
    solutions: Sequence[RidgeSolution], targets: Matrix
) -> tuple[RidgeSolution, Indices]:
    """Return a solution with the lowest leave-out error in each dimension, and its indices (d,) in `solutions`."""
    best = np.argmin([np.square(solution.left_out - targets).sum(axis=0) for solution in solutions], axis=0)

    def gather(field: str) -> Matrix:
        return np.stack([getattr(solutions[index], field)[..., d] for d, index in enumerate(best)], axis=-1)

    return RidgeSolution(gather("dual"), gather("intercept"), gather("left_out")), best


def _multiply_by_transpose(rows: Matrix, lower: Matrix) -> Matrix:
    """Return `rows @ lower.T` for the lower triangular `lower`, overwriting `rows`."""
    (multiply,) = get_blas_funcs(("trmm",), (rows,))
    return multiply(1.0, lower, rows.T, lower=True, overwrite_b=True).T


def _iter_group_batches(groups: Indices) -> Iterator[Indices]:
    """Yield the row indices (groups, size) of batches of equally sized groups."""
    order = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    if len(sizes) == 1:
        raise InputError(
            f"too few distinct anchors: all {len(groups)} in one training split are copies or share a group, so none "
            "can be held out. Judge more images that differ, or use more folds."
        )
    for size in np.unique(sizes):
        rows = order[starts[sizes == size, None] + np.arange(size)]
        yield from np.array_split(rows, min(len(rows), 1 + rows.size // _BATCH_SIZE))


def _compute_group_blocks(factor: Matrix, rows: Indices) -> Matrix:
    """Return each group's diagonal block of factor @ factor'. The rows of `factor` are in the order of `rows`."""
    if rows.shape[1] == 1:
        return np.einsum("ij,ij->i", factor, factor)[:, None, None].astype(float)
    parts = factor.reshape(*rows.shape, -1)
    return (parts @ parts.swapaxes(1, 2)).astype(float)


def _solve_blocks(blocks: Matrix, values: Matrix) -> Matrix:
    return values / blocks if blocks.shape[1] == 1 else np.linalg.solve(blocks, values)


class SupportBlock(ArrayModel):
    """One unscaled block of the training rows that new images are compared with."""

    rows: Array
    scaler: Scaler

    @cached_property
    def _scaled_rows(self) -> Matrix:
        return self.scaler.transform(self.rows)

    def compute_distances(self, block: Matrix) -> Matrix:
        """Return the squared distances (images, rows). Double precision makes them independent of the batch."""
        return compute_squared_distances(self.scaler.transform(block), self._scaled_rows)


class KernelMachine(ArrayModel):
    """The predictor Matérn(sum over blocks of weight * squared distance) @ dual + intercept."""

    weights: dict[str, float]
    dual: Array
    """(m, d): the coefficients of the first m support rows, which may be all of them."""
    intercept: Array


class KernelMachines(ArrayModel):
    """Fitted kernel machines that share their support rows."""

    kind: Literal["kernel-machines"] = "kernel-machines"
    support: dict[str, SupportBlock]
    machines: list[KernelMachine]

    def __len__(self) -> int:
        return len(self.machines)

    @property
    def blocks(self) -> list[str]:
        """The names of the blocks that the machines read."""
        return list(self.support)

    def predict(self, blocks: Blocks) -> Tensor:
        """Return the predictions (machines, images, d)."""
        batches = []
        for start in range(0, count_block_rows(blocks), 128):
            rows = slice(start, start + 128)
            distances = {
                name: support.compute_distances(blocks[name][rows]) for name, support in self.support.items()
            }
            batches.append([_predict_machine(machine, distances) for machine in self.machines])
        return np.concatenate(batches, axis=1)

    def select_methods(self, indices: list[int]) -> Self:
        """Return the machines at `indices`, without the support blocks that they do not read."""
        machines = [self.machines[index] for index in indices]
        used = {name for machine in machines for name in machine.weights}
        return type(self)(
            machines=machines, support={name: block for name, block in self.support.items() if name in used}
        )


def _predict_machine(machine: KernelMachine, distances: Blocks) -> Matrix:
    mixed = np.add.reduce(
        [weight * distances[name][:, : len(machine.dual)] for name, weight in machine.weights.items()]
    )
    return compute_matern_kernel(mixed) @ machine.dual + machine.intercept


def fit_kernel_weights(distances: Tensor, targets: Matrix) -> tuple[Vector, float]:
    """Return the weights of the squared `distances` (blocks, n, n) and the noise, shared by all `targets` (n, d)."""
    from scipy.optimize import minimize

    targets = targets[:, np.ptp(targets, axis=0) > 0]
    log_parameters = np.zeros(len(distances) + 2)
    if targets.size:
        log_parameters = minimize(
            compute_kernel_weight_loss,
            log_parameters,
            (distances, targets - targets.mean(axis=0)),
            jac=True,
            method="L-BFGS-B",
            bounds=[(-6, 6)] * len(distances) + [(-3, 3), (-4, 6)],
            options={"maxiter": 30, "ftol": 1e-5},
        ).x
    return _decode_log_parameters(log_parameters)


def compute_kernel_weight_loss(
    log_parameters: Vector, distances: Tensor, targets: Matrix
) -> tuple[float, Vector]:
    """Return the negative log posterior and its gradient.

    `log_parameters` holds the log of each block's weight, of their common scale and of the noise, each with a standard
    Gaussian prior. Each dimension's amplitude is profiled out, so the loss is independent of its units.
    """
    weights, noise = _decode_log_parameters(log_parameters)
    n, d = targets.shape
    flat = distances.reshape(len(distances), -1)
    r = np.sqrt((3 * weights).astype(flat.dtype) @ flat).reshape(n, n)
    decay = np.exp(-r)
    factor = compute_inverse_cholesky(((1 + r) * decay).astype(float), noise)
    solved = factor.T @ (factor @ targets)
    data_fit = np.einsum("ij,ij->j", targets, solved)
    loss = (
        n / 2 * np.log(data_fit / np.square(targets).sum(axis=0)).sum() - d * np.log(factor.diagonal()).sum()
    )

    # One triangle of the inverse, doubled, suffices: the distances are symmetric with a zero diagonal.
    (triangular_product,) = get_lapack_funcs(("lauum",), (factor,))
    triangle = triangular_product(factor, lower=True, overwrite_c=True)[0].T
    noise_gradient = noise / 2 * (d * np.trace(triangle) - (np.square(solved) * (n / data_fit)).sum())
    kernel_gradient = (d * triangle - (solved * (n / 2 / data_fit)) @ solved.T).astype(flat.dtype)
    weight_gradient = -1.5 * weights * (flat @ (kernel_gradient * decay).ravel())
    return loss + log_parameters @ log_parameters / 2, np.r_[
        weight_gradient, weight_gradient.sum(), noise_gradient
    ] + log_parameters


def _decode_log_parameters(log_parameters: Vector) -> tuple[Vector, float]:
    """Return the block weights and the noise that `log_parameters` encode."""
    weights = np.exp(log_parameters[:-2] + log_parameters[-2] + _PRIOR_LOG_SCALE) / (len(log_parameters) - 2)
    return weights, float(np.exp(log_parameters[-1] + _PRIOR_LOG_NOISE))
