import numpy as np
import pytest

from kinspace.core.schemas.metrics import DimensionScore, MethodScore, Report, Share
from kinspace.reports.evidence import Evidence

NOISE_BY_METHOD = {"rnm": 1.4, "hsv": 0.6, "mean": 1.0, "stacking": 0.3, "rvm": 1.7}


def compute_method_score(name, y_true, y_pred, dimensions):
    """Return the MethodScore of `y_pred`, with per-dimension metrics."""
    errors = y_pred - y_true
    per_dimension = [
        DimensionScore(
            dimension=dimension,
            mae=abs(error).mean(),
            mse=(error**2).mean(),
            r2=1 - (error**2).mean() / values.var() if np.ptp(values) else None,
            mae_relative=abs(error).mean() / np.ptp(values) if np.ptp(values) else None,
        )
        for dimension, error, values in zip(dimensions, errors.T, y_true.T, strict=True)
    ]
    return MethodScore(
        name=name,
        mee=np.linalg.norm(errors, axis=1).mean(),
        mae=abs(errors).mean(),
        mse=(errors**2).mean(),
        r2=1 - NOISE_BY_METHOD[name] ** 2,
        per_dimension=per_dimension,
    )


@pytest.fixture
def report_factory():
    """A factory of a report and its evidence, with one dimension per spread. Extra keywords override report fields."""

    def build_report(spreads=(3, 2, 1), anchors=40, placed=20, offset=0.0, names=None, prefix="", **fields):
        rng = np.random.default_rng(0)
        dimensions = names or [f"d{index + 1}" for index in range(len(spreads))]
        true_positions, noise = rng.normal(size=(2, anchors, len(spreads))) * spreads
        true_positions += offset
        methods = {
            name: compute_method_score(name, true_positions, true_positions + noise_scale * noise, dimensions)
            for name, noise_scale in NOISE_BY_METHOD.items()
        }
        report = Report(
            recipe="default",
            method="stacking",
            dimensions=dimensions,
            anchors=anchors,
            copies=0,
            folds=5,
            learned=True,
            verdict="The model can be trusted.",
            held_out=methods["stacking"],
            methods=list(methods.values()),
            shares=[Share(dimension=dimension, method="hsv", weight=1) for dimension in dimensions],
        )
        evidence = Evidence(
            anchors=[f"{prefix}anchor_{index}.jpg" for index in range(anchors)],
            true_positions=true_positions,
            predicted=true_positions + NOISE_BY_METHOD["stacking"] * noise,
            placed=[f"{prefix}placed_{index}.jpg" for index in range(placed)],
            positions=rng.normal(size=(placed, len(spreads))) * spreads + offset,
            radius=np.ones(placed),
            novelty=rng.random(placed),
        )
        return report.model_copy(update=fields), evidence

    return build_report
