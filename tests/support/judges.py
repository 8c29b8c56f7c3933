"""Generated respondents, who answer from true positions."""

import numpy as np


def generate_triplets(positions, count, seed=0, noise=0.15):
    """Return (count, 3) indices into `positions`: anchor, near and far.

    `noise` is the standard deviation of the Gaussian noise on the log ratio of the two distances.
    """
    generator = np.random.default_rng(seed)
    rows = generator.random((count, len(positions))).argsort(axis=1)[:, :3]
    near, far = (
        np.linalg.norm(positions[rows[:, 0]] - positions[rows[:, column]], axis=1) for column in (1, 2)
    )
    swapped = near * np.exp(generator.normal(0, noise, count)) > far
    rows[swapped] = rows[swapped][:, [0, 2, 1]]
    return rows


def compute_triplet_accuracy(positions, rows):
    """Return the fraction of the triplets in `rows` whose anchor is closer to near than to far in `positions`."""
    near, far = (
        np.linalg.norm(positions[rows[:, 0]] - positions[rows[:, column]], axis=1) for column in (1, 2)
    )
    return np.mean(near < far)
