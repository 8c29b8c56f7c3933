"""Client operations that take several requests: adding images, training, activating, tagging and `run`."""

from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, get_args

from ..core.errors import ConflictError, InputError, SetupError, TrainingError
from ..core.schemas.base import Failure
from ..core.schemas.images import Added, Backlog, Copied, Receipt, Receipts, TagFormat
from ..core.schemas.imports import Imported
from ..core.schemas.metrics import Report
from ..core.schemas.models import (
    OPEN_TRAINING_STATES,
    ModelInfo,
    RunResult,
    Selection,
    Status,
    TrainingInfo,
    TrainingState,
)
from ..formats.images.discovery import DiscoveryResult
from .files import (
    StrPath,
    TableUploader,
    build_names_file_parts,
    compute_file_digest,
    download_file,
    download_report,
    iter_upload_batches,
    open_multipart,
    to_table_files,
    translate_write_errors,
    write_file,
)
from .transport import Connection

_CHECK_BATCH_SIZE = 1000

_STAGE_LABELS = {
    TrainingState.EXTRACTING: "Extracting anchors",
    TrainingState.FITTING: "Training",
    TrainingState.PLACING: "Placing",
}


class ImageUploader:
    """Adds images: checks which ones the server needs, uploads those, and waits for their jobs."""

    def __init__(self, api: Connection, scan: DiscoveryResult, replace: bool) -> None:
        """Check the files in `scan` without storing any. Raise `ConflictError` if a name belongs to another image."""
        self._api, self._scan, self._replace = api, scan, replace
        self._receipts: dict[str, Receipt] = {}
        self._skipped_count = scan.skipped
        files = iter(scan.files.items())
        while offers := [
            {"image": name, "digest": compute_file_digest(path)}
            for name, path in islice(files, _CHECK_BATCH_SIZE)
        ]:
            self._record_receipts(
                api.send_with_retry(
                    Receipts, "POST", "checks/images", json=offers, params={"replace": replace}
                )
            )
            api.report_progress("Reading", len(self._receipts), len(scan.files))
        if conflicts := self._list_rejections():
            suffix = f" The same applies to {len(conflicts) - 1} more." if len(conflicts) > 1 else ""
            raise ConflictError(f"{conflicts[0].image}: {conflicts[0].cause}{suffix} Nothing was added.")

    def copy_objects(self, location: str, prefix: str, access: dict[str, str]) -> None:
        """Make the server add the objects under the bucket prefix `location`."""
        request = {"location": location, "prefix": prefix, "replace": self._replace, "after": "", **access}
        object_count = 0
        while request["after"] is not None:
            copied = self._api.send_with_retry(Copied, "POST", "copies", json=request)
            self._record_receipts(copied)
            self._skipped_count += copied.skipped
            object_count += len(copied.files)
            self._api.report_progress("Copying", object_count, 0)
            request["after"] = copied.next
        if not object_count:
            raise InputError(f"there are no images in {location}.")

    def upload_files(self, recipe: str | None, wait: bool) -> Added:
        """Upload the new and changed files, and return the counts. The server extracts the features of `recipe`."""
        changed_files = {
            name: path
            for name, path in self._scan.files.items()
            if self._receipts[name].status != "unchanged"
        }
        uploaded_count = 0
        for batch in iter_upload_batches(changed_files):
            with open_multipart(batch, replace=self._replace, recipe=recipe) as request:
                self._record_receipts(self._api.send_with_retry(Receipts, "POST", "images", **request))
            uploaded_count += len(batch)
            self._api.report_progress("Storing", uploaded_count, len(changed_files))
        failures = (
            self._scan.refused
            + self._list_rejections()
            + (self._wait_for_jobs() if wait or self._api.is_standalone else [])
        )
        failed_names = {failure.image for failure in failures}
        counts = Counter(
            receipt.status for name, receipt in self._receipts.items() if name not in failed_names
        )
        return Added(
            added=counts["added"],
            replaced=counts["replaced"],
            unchanged=counts["unchanged"],
            skipped=self._skipped_count,
            failed=failures,
            warnings=self._api.send_with_retry(Status, "GET", "status").warnings if counts else [],
        )

    def _record_receipts(self, receipts: Receipts) -> None:
        self._receipts |= {receipt.image: receipt for receipt in receipts.files}

    def _list_rejections(self) -> list[Failure]:
        return [
            Failure(image=receipt.image, cause=receipt.cause or "")
            for receipt in self._receipts.values()
            if receipt.status == "refused"
        ]

    def _wait_for_jobs(self) -> list[Failure]:
        """Wait for the images' jobs and return the failures.

        Unchanged images are included, because an earlier command may have left their jobs unfinished.
        """
        ids = [receipt.id for receipt in self._receipts.values() if receipt.id is not None]
        if not ids:
            return []
        failures = wait_for_images(self._api, min(ids), max(ids), len(ids))
        return [failure for failure in failures if failure.image in self._receipts]


def wait_for_images(api: Connection, first_id: int, last_id: int, image_count: int) -> list[Failure]:
    """Wait until no image with an id from `first_id` to `last_id` has a job. Return the collection's failed images."""
    for backlog in api.poll(Backlog, "backlog", first=first_id, last=last_id):
        if not backlog.images:
            break
        if backlog.blocked:
            raise SetupError(backlog.blocked)
        api.report_progress("Extracting", max(image_count - backlog.images, 0), image_count)
    return [Failure(image=image.image, cause=image.cause or "") for image in api.iter_images("failed")]


def train_model(api: Connection, wait: bool, **request: Any) -> TrainingInfo:
    """Start a training and follow it. `request` holds the fields of `TrainingRequest`."""
    return follow_training(api, api.send_request(TrainingInfo, "POST", "trainings", json=request), wait)


def follow_training(api: Connection, training: TrainingInfo, wait: bool) -> TrainingInfo:
    """Return the latest state of `training`, after polling until it ends if `wait` is set or `api` is standalone.

    Raise `SetupError` if it is blocked, and `TrainingError` if it failed or was cancelled.
    """
    api.notify(f"Training {training.id} plans up to {training.planned:,} jobs.")
    updates = api.poll(TrainingInfo, f"trainings/{training.id}")
    wait = wait or api.is_standalone
    notify_once = cache(api.notify)
    while wait and training.state in OPEN_TRAINING_STATES:
        if training.blocked:
            raise SetupError(training.cause)
        if training.cause:
            notify_once(training.cause)
        api.report_progress(
            "Tagging" if training.tagger else _STAGE_LABELS[training.state], training.done, training.total
        )
        training = next(updates)
    if training.state in (TrainingState.FAILED, TrainingState.CANCELLED):
        raise TrainingError(f"the training ended without a model: {training.cause}")
    if training.model is None:
        return training
    return training.model_copy(update={"warnings": api.send_with_retry(Status, "GET", "status").warnings})


def activate_model(api: Connection, number: int, wait: bool) -> ModelInfo:
    """Request the activation of the model `number` and follow it."""
    return follow_activation(api, api.send_request(ModelInfo, "POST", f"models/{number:d}/activate"), wait)


def follow_activation(api: Connection, model: ModelInfo, wait: bool) -> ModelInfo:
    """Return the latest state of `model`, after polling until it is active if `wait` is set or `api` is standalone.

    Raise `SetupError` if placement is blocked, and `ConflictError` if the activation was cancelled or superseded.
    """
    number = model.number
    if model.state == "kept" or not (wait or api.is_standalone):
        return model
    updates = api.poll(ModelInfo, f"models/{number:d}")
    notify_once = cache(api.notify)
    while model.state == "placing":
        status = api.send_with_retry(Status, "GET", "status")
        if status.blocked:
            raise SetupError(status.blocked)
        for warning in status.warnings:
            notify_once(warning)
        api.report_progress("Placing", model.placed, status.images.total)
        model = next(updates)
    if model.state != "active":
        raise ConflictError(f"the change to model {number} was cancelled, or another model was chosen.")
    return model


def train_tagger(
    api: Connection, labels: Any, names_file: StrPath | None, recipe: str, wait: bool
) -> TrainingInfo:
    """Upload `labels`, start a tag training and follow it."""
    with open_multipart(to_table_files(labels), recipe=recipe) as request:
        request["files"] += build_names_file_parts(names_file)
        training = api.send_request(TrainingInfo, "POST", "tags", **request)
    return follow_training(api, training, wait)


def get_tag_format(path: Path) -> str:
    """Return the tag export format that the extension of `path` names, or raise `InputError`."""
    format = path.suffix.lower().removeprefix(".")
    if format not in get_args(TagFormat):
        raise InputError(f"{path}: the name must end in .csv, .parquet or .xlsx.")
    return format


def export_tags(api: Connection, path: Path) -> None:
    """Stream every image's tags to `path`."""
    with api.stream("GET", "tags/export", params={"format": get_tag_format(path)}) as response:
        write_file(path, response.iter_bytes())


@dataclass(frozen=True)
class RunWorkflow:
    """The steps of `Client.run`: validate, add the images, import the tables, train and write the outputs."""

    scan: DiscoveryResult
    replace: bool
    judgments: TableUploader
    append: bool
    supersede: bool
    groups: TableUploader | None
    recipe: str
    dimensions: int | None
    output_directory: Path

    def execute(self, api: Connection) -> RunResult:
        """Run the steps and return the result. All inputs are validated before anything is stored."""
        names = list(self.scan.files)
        for table in filter(None, (self.judgments, self.groups)):
            table.send("checks", names)
        uploader = ImageUploader(api, self.scan, self.replace)
        api.send("POST", "checks/recipe", json={"recipe": self.recipe})
        with translate_write_errors(self.output_directory):
            self.output_directory.mkdir(parents=True, exist_ok=True)

        added = uploader.upload_files(self.recipe, wait=True)
        imported = Imported.model_validate_json(
            self.judgments.send("imports", names, append=self.append, supersede=self.supersede)
        )
        if self.groups:
            self.groups.send("imports", names)
        training = train_model(
            api, True, recipe=self.recipe, dimensions=self.dimensions, imports=imported.imports
        )
        model = training.model
        assert model is not None

        is_activated = model.state != "kept"
        selection = Selection(images=names, model=model.number, failed=self.scan.refused)
        report = self._write_outputs(api, selection, has_placements=is_activated)
        warnings = [*filter(None, [training.cause]), *imported.warnings, *model.warnings]
        unplaced_names = {image.image for image in (*report.failed, *api.iter_images("waiting"))}
        return RunResult(
            out=str(self.output_directory),
            images=added.model_copy(update={"failed": report.failed, "warnings": training.warnings}),
            excluded=imported.excluded,
            placed=len(set(names) - unplaced_names) if is_activated else 0,
            model=model.model_copy(update={"warnings": warnings}),
        )

    def _write_outputs(self, api: Connection, selection: Selection, has_placements: bool) -> Report:
        if has_placements:
            download_file(api, self.output_directory / "placements.csv", "export", selection)
        else:
            # An earlier run's file must not remain beside another model's report.
            with translate_write_errors(self.output_directory):
                (self.output_directory / "placements.csv").unlink(missing_ok=True)
        download_report(api, self.output_directory / "report.html", selection)
        report = api.send_request(Report, "POST", "report", json=selection.model_dump())
        write_file(self.output_directory / "report.json", [report.model_dump_json(indent=2).encode()])
        return report
