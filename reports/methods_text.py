"""Generation of a paper's methods paragraph and reference list from a stored model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel, ValidationError

from ..core.schemas.metrics import Report
from ..features.extractor import Extractor
from ..learning.encoders import AnyEncoder
from ..learning.folds import Validation
from ..learning.learners import AnyLearner, BlockRidge
from ..learning.metrics import RESAMPLE_COUNT
from .evidence import Evidence, Section
from .image_sections import describe_grouped_anchors

CITATIONS_BY_KIND: dict[str, tuple[str, ...]] = {
    "dinov2": ("DINOv2", "oquab"),
    "siglip": ("SigLIP", "zhai"),
    "onnx": ("the outputs of an ONNX network",),
    "imported": ("imported vectors",),
    "colour": ("an HSV histogram with Lab statistics",),
    "texture": ("local binary patterns at three scales", "ojala"),
    "lbp": ("local binary patterns", "ojala"),
    "colour-histogram": ("a colour histogram", "swain"),
    "local-colour-histogram": ("colour histograms of tiles", "swain"),
    "hog": ("histograms of oriented gradients", "dalal"),
    "hog-blocks": ("local histograms of oriented gradients", "dalal"),
    "sift": ("SIFT descriptors at keypoints", "lowe"),
    "dense-sift": ("dense SIFT descriptors", "lowe"),
    "dense-colour": ("dense colour descriptors",),
    "derivatives": ("Gaussian derivatives",),
    "outline": ("statistics of the outline",),
    "surface": ("statistics of the surface",),
    "structure": ("statistics of the layout of colours and edges",),
    "words": ("a bag of visual words", "csurka"),
    "vlad": ("VLAD", "jegou"),
    "fisher": ("Fisher vectors", "perronnin"),
    "block-ridge": ("kernel ridge regression with a Matérn-3/2 kernel", "rasmussen"),
    "matern": ("a Matérn-3/2 kernel", "rasmussen"),
    "landmarks": ("the Nyström approximation", "williams"),
    "least-squares": ("least squares",),
    "ridge": ("ridge regression", "hoerl"),
    "lasso": ("the lasso", "tibshirani"),
    "elastic-net": ("the elastic net", "zou"),
    "kernel-ridge": ("kernel ridge regression", "rasmussen"),
    "svr": ("support vector regression", "smola"),
    "stacking": ("non-negative stacking", "breiman"),
    "selection": ("selecting the best",),
    "weighting": ("a second regression on their out-of-fold predictions",),
    "tste": ("t-distributed stochastic triplet embedding", "maaten"),
    "ste": ("stochastic triplet embedding", "maaten"),
    "ckl": ("crowd kernel learning", "tamuz"),
    "gnmds": ("generalised non-metric multidimensional scaling", "agarwal"),
    "metric": ("metric multidimensional scaling", "borg"),
    "non-metric": ("non-metric multidimensional scaling", "kruskal"),
    "bootstrap": ("expanded percentile intervals", "efron", "hesterberg"),
}
"""For each kind of model component: its name in prose, followed by its keys in `REFERENCES`."""

_OMITTED_PARAMETERS = {"kind", "device", "file"}


@dataclass(frozen=True)
class Reference:
    """A bibliographic reference."""

    authors: str
    """The authors in reference-list form, separated by semicolons."""
    year: int
    details: str

    @property
    def citation(self) -> str:
        """The in-text citation, such as "Lowe, 2004"."""
        names = [author.partition(",")[0] for author in self.authors.split("; ")]
        return f"{f'{names[0]} et al.' if len(names) > 2 else ' & '.join(names)}, {self.year}"

    @property
    def list_entry(self) -> str:
        """The entry in the reference list."""
        *others, last = self.authors.split("; ")
        separator = ", " if last == "et al." else ", & "
        return f"{', '.join(others) + separator if others else ''}{last} ({self.year}). {self.details}"


def _parse_reference(line: str) -> Reference:
    """Parse a line of the form "authors | year | details"."""
    authors, year, details = line.split(" | ")
    return Reference(authors, int(year), details)


REFERENCES = {
    name: _parse_reference(line)
    for name, line in {
        "agarwal": "Agarwal, S.; Wills, J.; Cayton, L.; Lanckriet, G.; Kriegman, D.; Belongie, S. | 2007 | "
        "Generalized non-metric multidimensional scaling. International Conference on Artificial Intelligence "
        "and Statistics.",
        "borg": "Borg, I.; Groenen, P. J. F. | 2005 | Modern multidimensional scaling: Theory and applications "
        "(2nd ed.). Springer.",
        "breiman": "Breiman, L. | 1996 | Stacked regressions. Machine Learning, 24(1), 49–64.",
        "csurka": "Csurka, G.; Dance, C. R.; Fan, L.; Willamowski, J.; Bray, C. | 2004 | Visual categorization "
        "with bags of keypoints. ECCV Workshop on Statistical Learning in Computer Vision.",
        "dalal": "Dalal, N.; Triggs, B. | 2005 | Histograms of oriented gradients for human detection. IEEE "
        "Conference on Computer Vision and Pattern Recognition.",
        "efron": "Efron, B.; Tibshirani, R. J. | 1993 | An introduction to the bootstrap. Chapman & Hall.",
        "hesterberg": "Hesterberg, T. C. | 2015 | What teachers should know about the bootstrap: Resampling in "
        "the undergraduate statistics curriculum. The American Statistician, 69(4), 371–386.",
        "hoerl": "Hoerl, A. E.; Kennard, R. W. | 1970 | Ridge regression: Biased estimation for nonorthogonal "
        "problems. Technometrics, 12(1), 55–67.",
        "jegou": "Jégou, H.; Douze, M.; Schmid, C.; Pérez, P. | 2010 | Aggregating local descriptors into a "
        "compact image representation. IEEE Conference on Computer Vision and Pattern Recognition.",
        "kruskal": "Kruskal, J. B. | 1964 | Multidimensional scaling by optimizing goodness of fit to a "
        "nonmetric hypothesis. Psychometrika, 29(1), 1–27.",
        "lowe": "Lowe, D. G. | 2004 | Distinctive image features from scale-invariant keypoints. International "
        "Journal of Computer Vision, 60(2), 91–110.",
        "maaten": "van der Maaten, L.; Weinberger, K. | 2012 | Stochastic triplet embedding. IEEE International "
        "Workshop on Machine Learning for Signal Processing.",
        "ojala": "Ojala, T.; Pietikäinen, M.; Mäenpää, T. | 2002 | Multiresolution gray-scale and rotation "
        "invariant texture classification with local binary patterns. IEEE Transactions on Pattern Analysis "
        "and Machine Intelligence, 24(7), 971–987.",
        "oquab": "Oquab, M.; Darcet, T.; Moutakanni, T.; et al. | 2023 | DINOv2: Learning robust visual "
        "features without supervision. arXiv:2304.07193.",
        "perronnin": "Perronnin, F.; Sánchez, J.; Mensink, T. | 2010 | Improving the Fisher kernel for "
        "large-scale image classification. European Conference on Computer Vision.",
        "rasmussen": "Rasmussen, C. E.; Williams, C. K. I. | 2006 | Gaussian processes for machine learning. "
        "MIT Press.",
        "smola": "Smola, A. J.; Schölkopf, B. | 2004 | A tutorial on support vector regression. Statistics and "
        "Computing, 14(3), 199–222.",
        "swain": "Swain, M. J.; Ballard, D. H. | 1991 | Color indexing. International Journal of Computer "
        "Vision, 7(1), 11–32.",
        "tamuz": "Tamuz, O.; Liu, C.; Belongie, S.; Shamir, O.; Kalai, A. T. | 2011 | Adaptively learning the "
        "crowd kernel. International Conference on Machine Learning.",
        "tibshirani": "Tibshirani, R. | 1996 | Regression shrinkage and selection via the lasso. Journal of the "
        "Royal Statistical Society, Series B, 58(1), 267–288.",
        "williams": "Williams, C. K. I.; Seeger, M. | 2001 | Using the Nyström method to speed up kernel "
        "machines. Advances in Neural Information Processing Systems 13.",
        "zhai": "Zhai, X.; Mustafa, B.; Kolesnikov, A.; Beyer, L. | 2023 | Sigmoid loss for language image "
        "pre-training. IEEE/CVF International Conference on Computer Vision.",
        "zou": "Zou, H.; Hastie, T. | 2005 | Regularization and variable selection via the elastic net. Journal "
        "of the Royal Statistical Society, Series B, 67(2), 301–320.",
    }.items()
}


class CitationCollector:
    """Formats component names with in-text citations, and collects the cited references."""

    def __init__(self) -> None:
        self._cited: set[Reference] = set()

    def __call__(self, kind: str, settings: str = "") -> str:
        """Return the name of `kind`, followed by its citations and `settings` in parentheses.

        A kind that is not in `CITATIONS_BY_KIND`, such as a plugin's, is used as the name.
        """
        name, *keys = CITATIONS_BY_KIND.get(kind, (kind,))
        self._cited.update(REFERENCES[key] for key in keys)
        parenthetical = "; ".join(filter(None, [*(REFERENCES[key].citation for key in keys), settings]))
        return f"{name} ({parenthetical})" if parenthetical else name

    @property
    def references(self) -> list[str]:
        """The sorted reference-list entries of everything that was cited."""
        return sorted((reference.list_entry for reference in self._cited), key=str.casefold)


class _Recipe(BaseModel):
    """The recipe fields that the paragraph uses. Extractors are not validated, as a plugin may be uninstalled."""

    features: list[dict[str, Any]] = []
    encoders: list[AnyEncoder] = []
    learners: list[AnyLearner] = []
    validation: Validation = Validation()


def build_paragraph_section(report: Report, evidence: Evidence) -> Section | None:
    """Return the section with the methods paragraph and its references."""
    return Section("paragraph", "For a paper", report) if report.methods_paragraph else None


def add_methods_paragraph(
    report: Report, recipe: Mapping[str, Any], extractors: Sequence[Extractor]
) -> Report:
    """Return a copy of `report` with its methods paragraph and references.

    `extractors` are those that the trained model uses.
    """
    try:
        parsed_recipe = _Recipe.model_validate(recipe)
    except ValidationError:
        parsed_recipe = _Recipe()
    cite = CitationCollector()
    sentences = [
        *_describe_data(report),
        *_describe_features(parsed_recipe, extractors, cite),
        *_describe_space(report, cite),
        *([] if report.method == "joint" else _describe_learners(report, parsed_recipe, cite)),
        *_describe_validation(report, cite),
    ]
    return report.model_copy(update={"methods_paragraph": " ".join(sentences), "references": cite.references})


def _describe_data(report: Report) -> Iterator[str]:
    images = f"{report.anchors:,} images"
    if report.judgments == "coords":
        data = f"the coordinates of {images} in {_format_dimension_count(report)}"
    else:
        noun = "answers" if report.judgments == "answers" else "rated pairs"
        # The learning curve ends with all the judgments.
        counts = [
            f"{curve.values[-1]:,.0f} " for curve in report.curves if curve.against == noun and curve.values
        ]
        data = f"{''.join(counts)}{noun} {'about' if noun == 'answers' else 'of'} {images}"
    program = (
        f"Kinspace {report.version}" if report.version else f"Kinspace ({version('kinspace')} or earlier)"
    )
    yield (
        f'We used {program}, with the recipe "{report.recipe}", to predict positions in a similarity space from '
        f"images, trained on {data}."
    )


def _describe_features(
    recipe: _Recipe, extractors: Sequence[Extractor], cite: CitationCollector
) -> Iterator[str]:
    settings: dict[str, list[str]] = {}
    for fields in (extractor.model_dump(mode="json") for extractor in extractors):
        settings.setdefault(fields["kind"], []).append(_format_settings(fields))
    used_extractors = (
        cite(kind, "; and ".join(filter(None, descriptions))) for kind, descriptions in settings.items()
    )
    yield f"Each image was described by {_join_with_and(used_extractors)}."
    recipe_kinds = (str(feature.get("kind")) for feature in recipe.features)
    if unused_extractors := [
        CITATIONS_BY_KIND.get(kind, (kind,))[0] for kind in recipe_kinds if kind not in settings
    ]:
        yield f"Training also tried {_join_with_and(unused_extractors)}, which the final model does not use."
    if recipe.encoders:
        kinds: dict[str, list[str]] = {}
        for encoder in recipe.encoders:
            kinds.setdefault(encoder.kind, []).append(f"{encoder.words} words on {encoder.block}")
        encoders = (cite(kind, ", ".join(descriptions)) for kind, descriptions in kinds.items())
        yield f"Local descriptors were encoded as {_join_with_and(encoders)}, with codebooks from the training images."


def _describe_space(report: Report, cite: CitationCollector) -> Iterator[str]:
    parameters = dict(report.chosen)
    if "method" not in parameters:
        return
    blocks = parameters.pop("blocks", None)
    method = cite(
        parameters["method"],
        _format_settings(
            {name: value for name, value in parameters.items() if name in ("penalty", "offset")}
        ),
    )
    if report.judgments == "answers":
        yield "Each answer was reduced to triplets of an anchor, a nearer and a farther image."
    if blocks:
        yield (
            f"Positions in {_format_dimension_count(report)} were fitted as a function of the features ({blocks}) through "
            f"{cite('matern')}, plus a penalised offset for each training image, under the loss of {method}."
        )
    else:
        yield f"The training images were embedded in {_format_dimension_count(report)} by {method}."
    yield "These settings were chosen from the recipe's grid on judgments that were set aside."


def _describe_learners(report: Report, recipe: _Recipe, cite: CitationCollector) -> Iterator[str]:
    is_combined = report.method in ("stacking", "selection", "weighting")
    names_by_kind: dict[str, list[str]] = {}
    for learner in recipe.learners:
        if not isinstance(learner, BlockRidge):
            if learner.regressors and (learner.combine if is_combined else learner.name == report.method):
                names_by_kind.setdefault(learner.regressors[0].kind, []).append(learner.name)
        elif is_combined:
            uses_landmarks = report.anchors > learner.landmarks
            yield (
                f"Positions were predicted by {cite('block-ridge')} on each block of features and on a weighted "
                "mix of all blocks, with penalties chosen by leave-one-out error"
                + (
                    f", using {cite('landmarks', f'{learner.landmarks:,} landmarks')}."
                    if uses_landmarks
                    else "."
                )
            )
    if names_by_kind:
        learners = (
            cite(kind, f"models: {', '.join(learner_names)}") for kind, learner_names in names_by_kind.items()
        )
        validation = recipe.validation
        tuning = {
            "k-fold": f"{validation.folds}-fold cross-validation",
            "leave-one-out": "leave-one-out cross-validation",
            "subsampling": f"{validation.repeats} random splits that held out {validation.share:.0%}",
        }[validation.method]
        yield f"We fitted {_join_with_and(learners)}, tuned by {tuning} within the training images."
    if is_combined:
        yield f"These models were combined by {cite(report.method)}."


def _describe_validation(report: Report, cite: CitationCollector) -> Iterator[str]:
    score = report.held_out
    scores_by_method = {method.name: method for method in report.methods}
    grouped = describe_grouped_anchors(report)
    copies = f", with {grouped} held out together" if grouped else ""
    if report.judgments == "coords":
        procedure = f"scored by {report.folds}-fold cross-validation over images"
    else:
        procedure = (
            f"repeated without each of {report.folds} folds of images and every judgment that mentions them"
        )
    yield f"The whole procedure, tuning included, was {procedure}{copies}."
    if score.r2 is not None and score.mee is not None:
        measure, format_spec, baseline = "mee", ".3g", ("mean", "guessing the mean")
        result = (
            f"R², averaged over the dimensions, was {score.format_metric('r2', '.2f')}, "
            f"and the mean Euclidean error was"
        )
    elif score.answer_accuracy is not None:
        measure, format_spec, baseline = (
            "answer_accuracy",
            ".1%",
            ("cosine", "cosine distance on the features"),
        )
        result = "the share of triplets predicted was"
    elif score.rating_correlation is not None:
        measure, format_spec, baseline = (
            "rating_correlation",
            ".2f",
            ("cosine", "cosine distance on the features"),
        )
        result = "Pearson's correlation between predicted distances and rated dissimilarities was"
    else:
        return
    baseline_score = scores_by_method.get(baseline[0])
    has_baseline_score = baseline_score is not None and getattr(baseline_score, measure) is not None
    comparison = (
        f", against {baseline_score.format_metric(measure, format_spec)} for {baseline[1]}"
        if baseline_score and has_baseline_score
        else ""
    )
    yield f"On held-out images, {result} {score.format_metric(measure, format_spec)}{comparison}."
    if score.intervals:
        yield f"Confidence intervals are {cite('bootstrap')} from {RESAMPLE_COUNT:,} bootstrap resamples of the images."
    if not report.learned:
        yield "The model did not clearly beat the baselines."


def _format_dimension_count(report: Report) -> str:
    return f"{len(report.dimensions):,} dimension{'' if len(report.dimensions) == 1 else 's'}"


def _format_settings(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} = {value}"
        for name, value in values.items()
        if name not in _OMITTED_PARAMETERS and value is not None
    )


def _join_with_and(items: Iterable[str]) -> str:
    """Join the distinct `items` as an English list, such as "a, b and c"."""
    *others, last = list(dict.fromkeys(items)) or ["nothing"]
    return f"{', '.join(others)} and {last}" if others else last
