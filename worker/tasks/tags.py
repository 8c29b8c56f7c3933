"""The tasks that train a tag model: the SVM grid search on each split, and the final fit."""

from typing import ClassVar

import numpy as np

from ...core.schemas.images import TagReport
from ...core.serialization import ArrayModel
from ...learning.classification import (
    Labels,
    SupportVectors,
    SvmResult,
    evaluate_cost,
    fit_tag_inputs,
    score_tags,
)
from ...learning.encoders import BlockSource
from ...learning.folds import Validation
from ...learning.kernels import Kernel, PairwiseCache
from ...learning.preprocessing import PreprocessingParams
from ...models.artifacts import Tagger
from ...models.snapshot import Snapshot
from ...service.context import AppContext
from ...service.snapshots import read_result
from .base import Task
from .regression import FoldTask, Splits


class SvmSearchResult(ArrayModel):
    """The result of `SvmSearchTask`. `trials` holds one result for each value of C."""

    sources: dict[str, BlockSource]
    kernel: Kernel
    trials: list[SvmResult]


class SvmSearchTask(FoldTask):
    """Validates SVMs with one kernel on one split, for each value of C in `costs`."""

    kind: ClassVar[str] = "try-machines"
    sources: dict[str, BlockSource]
    preparation: PreprocessingParams
    kernel: Kernel
    costs: tuple[float, ...]
    validation: Validation

    @property
    def subject(self) -> str:
        return f"{len(self.costs)} values of C with the {self.kernel.kernel} kernel"

    def run(self, context: AppContext) -> SvmSearchResult:
        """Return the validation result for each value of C."""
        snapshot, blocks = self.load_anchors(context)
        labels, training_mask = (
            _select_learnable_labels(snapshot, self.derived)[0],
            self.derived.folds != self.fold,
        )
        inputs = fit_tag_inputs(blocks, self.sources, self.preparation, training_mask)[2]
        gram = self.kernel.compute_gram(PairwiseCache(inputs, inputs))
        splits = self.validation.split(self.derived.groups[training_mask])
        trials = [
            evaluate_cost(gram, labels.values, C, np.flatnonzero(training_mask), splits) for C in self.costs
        ]
        return SvmSearchResult(sources=self.sources, kernel=self.kernel, trials=trials)


class AssembleTaggerTask(Task):
    """The last task of a tag training: fits the SVMs with the best hyperparameters on all labelled images."""

    kind: ClassVar[str] = "finish-tagger"
    recipe: str
    preparation: PreprocessingParams
    splits: str
    derived: Splits
    whole: list[str]
    """The keys of the grid search's results on all labelled images."""
    folds: list[list[str]]
    """For each fold, the keys of the grid search's results with that fold held out."""

    def run(self, context: AppContext) -> Tagger:
        """Return the tag model with its held-out report."""
        snapshot, blocks = self.load_anchors(context)
        labels, warnings = _select_learnable_labels(snapshot, self.derived)
        held_out = np.empty(labels.values.shape)
        for fold, keys in enumerate(self.folds):
            held_out[self.derived.folds == fold] = _find_best_trial(context, keys)[1].held_out
        best_result, trial = _find_best_trial(context, self.whole)
        sources, prepared, inputs = fit_tag_inputs(
            blocks, best_result.sources, self.preparation, np.ones(len(held_out), bool)
        )
        return Tagger(
            tags=labels.tags,
            extractor_specs=self.select_extractor_specs(
                context, [source.block for source in sources.values()]
            ),
            sources=sources,
            machines=SupportVectors.fit(prepared, best_result.kernel, inputs, labels.values, trial.C),
            sigmoids=trial.sigmoids,
            names=snapshot.names,
            digests=snapshot.digests,
            labels=labels.values,
            report=TagReport(
                recipe=self.recipe,
                kernel=best_result.kernel.kernel + best_result.kernel.format_parameters(("kernel",)),
                C=trial.C,
                labelled=len(held_out),
                folds=len(self.folds),
                held_out=score_tags(labels, held_out, self.derived.groups),
                warnings=snapshot.warnings + warnings,
            ),
        )


def _select_learnable_labels(snapshot: Snapshot, splits: Splits) -> tuple[Labels, list[str]]:
    assert isinstance(snapshot.judgments, Labels)
    return snapshot.judgments.select_learnable_tags(splits.copies)


def _find_best_trial(context: AppContext, keys: list[str]) -> tuple[SvmSearchResult, SvmResult]:
    """Return the result under `keys` that contains the trial with the lowest loss, and that trial."""
    results = [read_result(context, SvmSearchResult, key) for key in keys]
    return min(
        ((result, trial) for result in results for trial in result.trials),
        key=lambda candidate: candidate[1].loss,
    )
