"""The portable model file (checksum, model card and serialized model), and the validation of imported models."""

import json
from importlib.metadata import version
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
from pydantic import ValidationError

from ..core import limits
from ..core.digests import compute_digest
from ..core.errors import (
    InputError,
    KinspaceError,
    LimitError,
    SetupError,
    describe_error,
    format_validation_error,
)
from ..core.schemas.models import MODEL_FILE_MAGIC, ModelCard, Need
from ..core.serialization import deserialize_model, read_model_json, serialize_model
from ..core.settings import Settings
from ..core.validation import is_contained_path, normalize_image_name
from ..features.imported import Imported
from ..features.networks.transformer import TransformerExtractor
from .artifacts import MODEL_FORMAT_VERSION, TrainedModel
from .extractor_spec import ExtractorSpec
from .recipe import Recipe


def list_extractor_paths(model: TrainedModel) -> list[str]:
    """Return the files that the extractors of `model` read, including its recipe's unused extractors."""
    extractors = [
        *Recipe.model_validate(model.recipe).features,
        *(spec.extractor for spec in model.extractor_specs),
    ]
    return [path for extractor in extractors for path in extractor.list_file_paths()]


def check_model(model: TrainedModel) -> None:
    """Raise `InputError` if `model` is inconsistent or unsafe. No file is read and no extractor is loaded."""
    for path in list_extractor_paths(model):
        if not is_contained_path(path):
            raise InputError(f"it asks to read {path!a}. A model may name only files below KINSPACE_WEIGHTS.")
    _check_metadata(model)
    _check_arrays(model)
    for image_count in (1, 2):
        blocks = {}
        for spec in model.extractor_specs:
            blocks |= spec.deserialize_blocks([spec.serialize_blocks(spec.probe)] * image_count)
        with np.errstate(all="ignore"):
            placed = model.space.place(blocks)
        for array in (placed.positions, placed.points):
            has_shape = array.shape == (image_count, len(model.space.dimensions))
            _require(has_shape and np.isfinite(array).all(), "it does not place a test image")
        _require(
            placed.radius.shape == placed.novelty.shape == (image_count,), "it gives no radius or novelty"
        )


def _check_metadata(model: TrainedModel) -> None:
    space, report, specs = model.space, model.report, model.extractor_specs
    _require(0 < len(specs) <= len(model.recipe["features"]), "its extractors do not match its recipe")
    _require(not any(isinstance(spec.extractor, Imported) for spec in specs), "it uses imported features")
    _require(len({spec.identity for spec in specs}) == len(specs), "it has a duplicate extractor")
    _require(0 < len(set(space.dimensions)) == len(space.dimensions), "its dimensions are not distinct")
    _require(len(space.dimensions) <= limits.MAX_DIMENSIONS, "it has too many dimensions")
    _require(0 < space.unit < np.inf, "its unit is not a positive number")
    report_matches = (report.dimensions, report.measure) == (space.dimensions, space.measure)
    _require(
        report_matches and report.method in [method.name for method in report.methods],
        "its report describes another model",
    )
    # Postgres stores neither NaN nor NUL.
    text = json.dumps(report.model_dump(), allow_nan=False)
    _require("\\u0000" not in text.replace("\\\\", ""), "its report contains a NUL character")
    _require(
        all(normalize_image_name(name) == name for name in model.anchors.names),
        "an anchor has an invalid name",
    )


def _check_arrays(model: TrainedModel) -> None:
    """Check the per-anchor arrays, of which placing a test image reads at most one row."""
    anchors, detector = model.anchors, model.space.novelty_detector
    n, d = len(anchors.names), len(model.space.dimensions)
    matrices = (anchors.positions, anchors.held_out, model.space.search_shifts)
    vectors = (anchors.radius, anchors.errors, detector.knn_distances, detector.duplicate_radii)
    _require(
        0 < n == len(anchors.digests) == len(detector.anchors)
        and all(array.shape == (n, d) for array in matrices)
        and all(array.shape == (n,) for array in vectors),
        f"its arrays do not fit {n:,} anchors in {d:,} dimensions",
    )
    finite_arrays = (anchors.positions, model.space.search_shifts, detector.knn_distances)
    _require(
        all(np.isfinite(array).all() for array in finite_arrays) and not np.isinf(anchors.radius).any(),
        "an anchor has a value that is not finite",
    )


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise InputError(f"the model in it is not sound: {reason}.")


def check_reproduced(spec: ExtractorSpec, settings: Settings) -> None:
    """Download any missing weights, and raise `SetupError` with the cause if this process does not reproduce `spec`."""
    if spec.is_reproduced(settings):
        return
    local_version, extractor = spec.compute_local_spec(settings).version, spec.extractor
    expected_digest, local_digest = spec.version.rpartition("-")[2], local_version.rpartition("-")[2]
    if expected_digest != local_digest and isinstance(extractor, TransformerExtractor):
        raise SetupError(
            f"it needs the weights of {extractor.repository} with the SHA-256 {expected_digest}, but the "
            f"local weights have {local_digest}. Put the expected weights in the directory KINSPACE_WEIGHTS."
        )
    if expected_digest != local_digest and extractor.list_file_paths():
        raise SetupError(
            f"it was trained with another {' or '.join(extractor.list_file_paths())} than the one here."
        )
    if local_version != spec.version:
        raise SetupError(
            f"it needs version {spec.version} of the {spec.kind} features, but this installation has {local_version}. "
            "Install the Kinspace that the file's second line names."
        )
    raise SetupError(
        f"this installation does not reproduce its {spec.kind} features for a test image. "
        "The CPU or a library differs too much from the exporter's."
    )


def write_model_file(model: TrainedModel) -> bytes:
    """Return `model` as a model file, with any path outside KINSPACE_WEIGHTS reduced to its file name."""
    for spec in model.extractor_specs:
        if isinstance(spec.extractor, Imported):
            raise InputError(
                f'the model uses the imported features "{spec.extractor.name}", which nobody else can compute '
                "from an image. Train on a recipe with extractors, such as an ONNX file, and export that."
            )
    private_paths = {
        path: PureWindowsPath(path).name
        for path in list_extractor_paths(model)
        if not is_contained_path(path)
    }
    specs = [
        ExtractorSpec.model_validate(
            dict(spec) | {"extractor": _replace_strings(spec.extractor.model_dump(), private_paths)}
        )
        for spec in model.extractor_specs
    ]
    report = model.report
    card = ModelCard(
        format=MODEL_FORMAT_VERSION,
        kinspace=version("kinspace"),
        recipe=report.recipe,
        dimensions=report.dimensions,
        anchors=report.anchors,
        verdict=report.verdict,
        held_out=report.held_out,
        needs=[describe_requirement(spec) for spec in specs],
    )
    exported = model.model_copy(
        update={"extractor_specs": specs, "recipe": _replace_strings(model.recipe, private_paths)}
    )
    body = card.model_dump_json().encode() + b"\n" + serialize_model(exported)
    for path in private_paths:
        if json.dumps(path, ensure_ascii=False)[1:-1].encode() in body:
            raise InputError(
                f"the model cannot be exported without disclosing the path {path}. "
                "Name that file by its path below KINSPACE_WEIGHTS, and train again."
            )
    data = MODEL_FILE_MAGIC + compute_digest(body).encode() + b"\n" + body
    if len(data) > limits.MAX_MODEL_BYTES:
        raise LimitError(
            f"the model is larger than the {limits.MAX_MODEL_BYTES // 2**20} MB that a file may be."
        )
    return data


def _replace_strings(value: Any, replacements: dict[str, str]) -> Any:
    """Return the nested `value` with every string that is a key of `replacements` replaced."""
    if isinstance(value, dict):
        return {key: _replace_strings(item, replacements) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_strings(item, replacements) for item in value]
    return replacements.get(value, value) if isinstance(value, str) else value


def describe_requirement(spec: ExtractorSpec) -> Need:
    """Return the model card's entry for `spec`: the version, files and weights that an importer needs."""
    requirement = Need(kind=spec.kind, version=spec.version, files=spec.extractor.list_file_paths())
    if not isinstance(spec.extractor, TransformerExtractor):
        return requirement
    weights = {"repository": spec.extractor.repository, "sha256": spec.version.rpartition("-")[2]}
    return requirement.model_copy(update=weights)


def read_model_file(data: bytes) -> TrainedModel:
    """Parse and validate the model file `data`, which is untrusted: its checksum detects only corruption."""
    if not data.startswith(MODEL_FILE_MAGIC):
        raise InputError("it is not a Kinspace model. `kinspace models export` writes one.")
    checksum, _, body = data.removeprefix(MODEL_FILE_MAGIC).partition(b"\n")
    if checksum != compute_digest(body).encode():
        raise InputError("it is damaged or cut short: its checksum does not match. Fetch it again.")
    card, _, payload = body.partition(b"\n")
    try:
        card_fields = json.loads(card)
        _check_format(card_fields["format"])
        _check_format(read_model_json(payload)["format"])
        model = _deserialize_payload(payload, str(card_fields["kinspace"]))
        check_model(model)
    except SetupError:
        raise
    except KinspaceError as error:
        raise InputError(str(error)) from error
    except Exception as error:
        # Inconsistent arrays can raise any type of exception in the code that uses them.
        raise InputError(f"the model in it is not sound ({describe_error(error)[:200]}).") from error
    return model


def _check_format(format_version: int) -> None:
    if format_version > MODEL_FORMAT_VERSION:
        raise InputError(
            f"it has format {format_version}, but this Kinspace reads up to {MODEL_FORMAT_VERSION}. Upgrade Kinspace."
        )


def _deserialize_payload(payload: bytes, writer_version: str) -> TrainedModel:
    try:
        return deserialize_model(TrainedModel, payload)
    except ValidationError as error:
        local_version = version("kinspace")
        cause = format_validation_error(error, keep_prefix=True)[:200]
        hint = (
            ""
            if writer_version == local_version
            else f" Kinspace {writer_version[:40]} wrote it, and this is {local_version}: upgrade if that is newer."
        )
        raise InputError(f"the model in it cannot be read ({cause}).{hint}") from error
