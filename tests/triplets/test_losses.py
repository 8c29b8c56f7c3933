"""The triplet loss functions and their compilation."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numba.core.caching import CacheImpl
from scipy.optimize import approx_fprime
from scipy.stats import ortho_group

from kinspace.triplets.compiler import jit_compile
from kinspace.triplets.losses import LOSSES, get_default_loss_parameter

parametrize_loss = pytest.mark.parametrize("name", LOSSES)
RANDOM = np.random.default_rng(0)
POINTS = RANDOM.normal(size=(12, 3))
TRIPLETS = np.array([RANDOM.permutation(12)[:3] for _ in range(80)], np.int32)
WEIGHTS = RANDOM.uniform(0, 3, 80)


def compute_reference_loss(name, parameter):
    near, far = (np.square(POINTS[TRIPLETS[:, 0]] - POINTS[TRIPLETS[:, k]]).sum(axis=1) for k in (1, 2))
    if name == "gnmds":
        violation = np.maximum(parameter + near - far, 0)
        return WEIGHTS @ np.where(violation < 1, violation**2 / 2, violation - 0.5)
    kernel = {
        "ckl": lambda squared: 1 / (squared + parameter),
        "ste": lambda squared: np.exp(-squared),
        "tste": lambda squared: (1 + squared / parameter) ** (-(parameter + 1) / 2),
    }[name]
    return -WEIGHTS @ np.log(kernel(near) / (kernel(near) + kernel(far)))


@parametrize_loss
@pytest.mark.parametrize("parameter", [0.3, 7.0])
def test_loss_matches_formula_and_gradient_matches_finite_differences(name, parameter):
    def evaluate_loss(flat_points):
        return LOSSES[name](flat_points.reshape(POINTS.shape), TRIPLETS, WEIGHTS, parameter)

    value, gradient = evaluate_loss(POINTS.ravel())
    assert value == pytest.approx(compute_reference_loss(name, parameter))
    assert gradient.ravel() == pytest.approx(
        approx_fprime(POINTS.ravel(), lambda x: evaluate_loss(x)[0]), abs=1e-4
    )


@parametrize_loss
def test_rigid_motion_preserves_loss_and_rotates_gradient(name):
    rotation = ortho_group.rvs(3, random_state=0)
    value, gradient = LOSSES[name](POINTS, TRIPLETS, WEIGHTS, 1.0)
    moved_value, moved_gradient = LOSSES[name](POINTS @ rotation + 5, TRIPLETS, WEIGHTS, 1.0)
    assert moved_value == pytest.approx(value)
    assert moved_gradient == pytest.approx(gradient @ rotation)


@parametrize_loss
@pytest.mark.parametrize("scale", [0, 1e-200, 1e100])
@pytest.mark.parametrize("dimensions", [1, 500])
def test_coincident_and_distant_points_give_finite_loss(name, scale, dimensions):
    points = POINTS * scale
    points[:4] = 0
    value, gradient = LOSSES[name](points, TRIPLETS, WEIGHTS, get_default_loss_parameter(name, dimensions))
    assert 0 < value < np.inf
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("index", [-1, 12])
def test_out_of_range_index_raises(index):
    with pytest.raises(IndexError, match="does not exist"):
        LOSSES["ste"](POINTS, np.array([[0, 1, index]], np.int32), np.ones(1), 0.0)


def test_second_process_uses_numba_cache_and_does_not_import_sklearn():
    LOSSES["tste"](POINTS, TRIPLETS, WEIGHTS, 1.0)
    code = """
import sys, numpy as np, kinspace.triplets.stress
from kinspace.triplets.losses import LOSSES
LOSSES["tste"](np.eye(3), np.array([[0, 1, 2]], np.int32), np.ones(1), 1.0)
print("sklearn" in sys.modules)
"""
    environment = os.environ | {"NUMBA_DEBUG_CACHE": "1"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert "data loaded" in output
    assert "saved" not in output
    assert output.split()[-1] == "False"


def test_compilation_works_without_writable_cache_directory(monkeypatch):
    def raise_permission_error(self):
        raise PermissionError

    for locator in CacheImpl._locator_classes:
        monkeypatch.setattr(locator, "ensure_cache_path", raise_permission_error)
    assert jit_compile(lambda x: x + 1)(1) == 2
