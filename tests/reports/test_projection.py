import numpy as np
from sklearn.decomposition import PCA

from kinspace.reports.projection import compute_plot_axes


def test_principal_axes_match_scikit_learn():
    positions = np.random.default_rng(0).normal(size=(200, 4)) * (1, 3, 2, 0.5) + 10
    pca = PCA(2).fit(positions)
    axes = compute_plot_axes(positions, list("abcd"))
    np.testing.assert_allclose(
        np.column_stack([axis.project_coordinates(positions) for axis in axes]), pca.transform(positions)
    )
    assert f"{pca.explained_variance_ratio_[0]:.0%} of the variance, led by b" in axes[0].label


def test_two_varying_dimensions_are_used_as_axes():
    positions = np.array([[1, 7, 5], [2, 7, 9], [4, 7, 6]])
    axes = compute_plot_axes(positions, list("abc"))
    assert [(axis.label, axis.project_coordinates(positions).tolist()) for axis in axes] == [
        ("a", [1, 2, 4]),
        ("c", [5, 9, 6]),
    ]


def test_collinear_anchors_get_one_axis():
    assert len(compute_plot_axes(np.outer(np.arange(20.0), (1, 2, 3)), list("abc"))) == 1
