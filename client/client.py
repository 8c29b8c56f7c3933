"""The typed client of the API, with one method for each user operation."""

import json
import os
from base64 import b64decode
from collections.abc import Iterable, Iterator, Sequence
from functools import partialmethod
from itertools import islice
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from pydantic import TypeAdapter

from ..core import limits
from ..core.errors import ConflictError, InputError
from ..core.metadata import ImportedMetadata
from ..core.schemas.images import Added, ImageInfo, ImageState, Placements, Removed, Retried, TaggerInfo
from ..core.schemas.imports import (
    Erased,
    Imported,
    ImportedFeatures,
    ImportedGroups,
    ImportInfo,
    ImportKind,
    RespondentInfo,
    Undone,
)
from ..core.schemas.metrics import Report
from ..core.schemas.models import (
    WARNING_HEADER,
    Cancelled,
    CollectionInfo,
    Comparison,
    Evaluation,
    ExportResult,
    ModelCard,
    ModelInfo,
    ModelPage,
    RecipeInfo,
    Retraining,
    RunResult,
    Selection,
    Status,
    TrainingInfo,
)
from ..core.schemas.search import Box, Explanation, Neighbours, NewToken, Searches, TokenInfo
from ..core.schemas.sources import SourceInfo
from ..core.schemas.studies import StudyInfo
from ..core.settings import read_settings
from ..core.validation import (
    DEFAULT_COLLECTION,
    DEFAULT_VECTOR_SET,
    ExportContent,
    normalize_collection_name,
    normalize_image_name,
)
from ..formats.images.discovery import DiscoveryResult, make_printable
from ..models.recipe_files import read_recipe_text, resolve_default_recipe
from . import workflows
from .files import (
    Conditions,
    Paths,
    Strings,
    StrPath,
    TableUploader,
    build_access_fields,
    build_image_names_parts,
    build_names_file_parts,
    build_search_fields,
    create_placements_writer,
    download_report,
    find_uploadable_images,
    get_export_format,
    is_url,
    iter_upload_batches,
    open_model_part,
    open_multipart,
    post_images,
    to_list,
    to_paths,
    to_source_location,
    to_table_files,
    write_file,
)
from .transport import Connection, NotifyCallback, ProgressCallback
from .workflows import ImageUploader, RunWorkflow, follow_activation, wait_for_images


class Client:
    """A client for one collection. Close it, or use it in a `with` block.

    `home`, `url` and `token` override the settings of the same names. `progress` is called with a stage's name, the
    completed count and the total count. `notify` is called with messages, such as a training's plan.
    """

    def __init__(
        self,
        collection: str = DEFAULT_COLLECTION,
        *,
        home: StrPath | None = None,
        url: str | None = None,
        token: str | None = None,
        progress: ProgressCallback | None = None,
        notify: NotifyCallback | None = None,
    ) -> None:
        self._settings = read_settings(home=home, url=url, token=token)
        self._api = Connection(self._settings, normalize_collection_name(collection), progress, notify)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def alone(self) -> bool:
        """Whether work stops when this client is closed, because no server or other process continues it."""
        return self._api.is_standalone

    def close(self) -> None:
        """Close the connection, and stop any work that runs in this process."""
        self._api.close()

    def run(
        self,
        images: Paths,
        *,
        coords: Any = None,
        answers: Any = None,
        similarities: Any = None,
        distances: Any = None,
        dimensions: int | None = None,
        groups: Any = None,
        recipe: StrPath = "default",
        out: StrPath = "kinspace-out",
        prefix: str = "",
        replace: bool = False,
        append: bool = False,
        supersede: bool = False,
        **options: Any,
    ) -> RunResult:
        """Add `images`, train on the given table only, and write their placements and the report to `out`."""
        tables_by_kind = {
            "coords": coords,
            "answers": answers,
            "similarities": similarities,
            "distances": distances,
        }
        uploaders = [
            TableUploader(self._api, kind, table, options)
            for kind, table in tables_by_kind.items()
            if table is not None
        ]
        if len(uploaders) != 1:
            raise InputError(f"give exactly one of {', '.join(tables_by_kind)}.")
        if append and supersede:
            raise InputError("give only one of --append and --supersede.")
        if coords is not None and dimensions is not None:
            raise InputError(
                "--dimensions is for answers and ratings. Coordinates define their own dimensions."
            )
        return RunWorkflow(
            recipe=resolve_default_recipe(read_recipe_text(recipe), uploaders[0].kind),
            scan=find_uploadable_images(images, prefix),
            replace=replace,
            judgments=uploaders[0],
            append=append,
            supersede=supersede,
            groups=None if groups is None else TableUploader(self._api, "groups", groups, {}),
            dimensions=dimensions,
            output_directory=Path(out).expanduser(),
        ).execute(self._api)

    def add(
        self,
        images: Paths,
        *,
        prefix: str = "",
        replace: bool = False,
        wait: bool = True,
        endpoint: str | None = None,
        region: str | None = None,
        profile: str | None = None,
    ) -> Added:
        """Add files, directories and `s3://` prefixes.

        If a file's name belongs to a different stored image, nothing is added unless `replace` is set. `endpoint`,
        `region` and `profile` configure access to the buckets, whose images are copied.
        """
        sources = to_list(images)
        paths, locations = [source for source in sources if not is_url(source)], list(filter(is_url, sources))
        access = build_access_fields(endpoint, region, profile)
        if access and not locations:
            raise InputError("an endpoint, a region and a profile are for s3:// sources only.")
        scan = (
            DiscoveryResult({}, 0, []) if locations and not paths else find_uploadable_images(paths, prefix)
        )
        uploader = ImageUploader(self._api, scan, replace)
        for location in locations:
            uploader.copy_objects(str(location), prefix, access)
        return uploader.upload_files(None, wait)

    def remove(self, names: str | Iterable[str]) -> Removed:
        """Remove the images in `names` atomically."""
        return self._api.send_request(
            Removed, "POST", "removals", json=[normalize_image_name(str(name)) for name in to_list(names)]
        )

    def retry(self, *, wait: bool = True) -> Retried:
        """Retry every failed image."""
        retried = self._api.send_request(Retried, "POST", "retry")
        if retried.images and (wait or self._api.is_standalone):
            failures = wait_for_images(self._api, retried.first, retried.last, retried.images)
            return retried.model_copy(update={"failed": failures})
        return retried

    def tag(
        self, labels: Any, recipe: StrPath = "default", *, names: StrPath | None = None, wait: bool = True
    ) -> TrainingInfo:
        """Train a tag model on a file or DataFrame of `labels`. It tags the collection and every image added later."""
        return workflows.train_tagger(self._api, labels, names, read_recipe_text(recipe), wait)

    def tags(self) -> TaggerInfo:
        """Return the active tag model with its held-out metrics."""
        return self._api.send_request(TaggerInfo, "GET", "tags")

    def export_tags(self, file: StrPath) -> None:
        """Write every image's tags and probabilities to `file`, as `.csv`, `.parquet` or `.xlsx`."""
        (path,) = to_paths(file)
        workflows.export_tags(self._api, path)

    def image(self, name: str) -> ImageInfo:
        """Return the details of the stored image `name`."""
        return self._api.send_request(ImageInfo, "GET", f"images/{quote(normalize_image_name(name))}")

    def images(self, state: ImageState | None = None) -> Iterator[ImageInfo]:
        """Iterate over every image, or those in `state`, ordered by name."""
        return self._api.iter_images(state)

    def status(self) -> Status:
        """Return the collection's image counts, active model, training and sources."""
        return self._api.send_request(Status, "GET", "status")

    def collections(self) -> list[CollectionInfo]:
        """Return all collections."""
        return TypeAdapter(list[CollectionInfo]).validate_json(self._api.send("GET", "/collections"))

    def watch(
        self,
        source: StrPath,
        *,
        prefix: str = "",
        prune: bool = False,
        copy: bool = False,
        endpoint: str | None = None,
        region: str | None = None,
        profile: str | None = None,
    ) -> SourceInfo:
        """Keep the collection synchronized with a directory or an `s3://` prefix.

        Without a server, synchronization runs only while this client is open. A bucket's images are read in place
        unless `copy` is set. `endpoint`, `region` and `profile` configure access to the bucket.
        """
        request = {"location": to_source_location(source), "prefix": prefix, "prune": prune}
        request |= build_access_fields(endpoint, region, profile) | ({"in_place": False} if copy else {})
        return self._api.send_request(SourceInfo, "POST", "sources", json=request)

    def unwatch(self, source: StrPath) -> None:
        """Stop watching `source`. Its images are kept."""
        self._api.send("DELETE", "sources", params={"location": to_source_location(source)})

    def import_table(
        self,
        kind: ImportKind,
        tables: Any,
        *,
        replace: bool = False,
        append: bool = False,
        supersede: bool = False,
        **options: Any,
    ) -> Imported:
        """Import one or more files, a pandas DataFrame or a NumPy array. `options` are those of `kinspace import`."""
        return Imported.model_validate_json(
            TableUploader(self._api, kind, tables, options).send(
                "imports", replace=replace, append=append, supersede=supersede
            )
        )

    import_coords = partialmethod(import_table, "coords")
    import_answers = partialmethod(import_table, "answers")
    import_similarities = partialmethod(import_table, "similarities")
    import_distances = partialmethod(import_table, "distances")

    def import_groups(
        self, tables: Any, *, names: StrPath | None = None, replace: bool = False
    ) -> ImportedGroups:
        """Import tables of images and their groups. Cross-validation holds out each group as a whole."""
        return ImportedGroups.model_validate_json(
            TableUploader(self._api, "groups", tables, {"names": names}).send("imports", replace=replace)
        )

    def import_features(
        self,
        tables: Any,
        *,
        name: str = DEFAULT_VECTOR_SET,
        names: StrPath | None = None,
        replace: bool = False,
        wait: bool = True,
    ) -> ImportedFeatures:
        """Import the user's feature vectors. `names` is a file that lists the image of each row of an array."""
        uploader = TableUploader(self._api, "features", tables, {"names": names})
        imported = ImportedFeatures.model_validate_json(uploader.send("imports", name=name, replace=replace))
        if imported.images and (wait or self._api.is_standalone):
            wait_for_images(self._api, imported.first, imported.last, imported.images)
        return imported

    def import_metadata(
        self,
        tables: Any,
        *,
        names: StrPath | None = None,
        replace: bool = False,
        text: str | Iterable[str] = (),
        skip_missing: bool = False,
    ) -> ImportedMetadata:
        """Attach metadata columns to images. The columns in `text` are not parsed as numbers."""
        uploader = TableUploader(self._api, "metadata", tables, {"names": names})
        return ImportedMetadata.model_validate_json(
            uploader.send("imports", replace=replace, text=to_list(text), skip_missing=skip_missing)
        )

    def imports(self) -> list[ImportInfo]:
        """Return the imports of judgments, oldest first."""
        return TypeAdapter(list[ImportInfo]).validate_json(self._api.send("GET", "imports"))

    def undo_import(self, id: int) -> Undone:
        """Revert the judgments to what they would be without the import `id`. Existing models do not change."""
        return self._api.send_request(Undone, "DELETE", f"imports/{id:d}")

    def respondents(self) -> list[RespondentInfo]:
        """Return the respondents who gave answers or ratings."""
        return TypeAdapter(list[RespondentInfo]).validate_json(self._api.send("GET", "respondents"))

    def erase_respondent(self, id: str) -> Erased:
        """Permanently erase a respondent's answers and `id` from the collection. Models keep what they learned."""
        return self._api.send_request(Erased, "POST", "erasures", json={"respondent": str(id)})

    def recipes(self) -> list[RecipeInfo]:
        """Return the built-in recipes."""
        return TypeAdapter(list[RecipeInfo]).validate_json(self._api.send("GET", "/recipes"))

    def train(
        self,
        recipe: StrPath = "default",
        *,
        dimensions: int | None = None,
        imports: list[int] | None = None,
        activate: bool = True,
        wait: bool = True,
    ) -> TrainingInfo:
        """Train a model. `recipe` is the name of a built-in recipe or the path of a `.toml` file."""
        return workflows.train_model(
            self._api,
            wait,
            recipe=read_recipe_text(recipe),
            dimensions=dimensions,
            imports=imports,
            activate=activate,
        )

    def retrain(self, recipe: StrPath | None = "default") -> Retraining:
        """Make the scheduler train `recipe` whenever the judgments change. None disables retraining."""
        text = None if recipe is None else read_recipe_text(recipe)
        return self._api.send_request(Retraining, "PUT", "retraining", json={"recipe": text})

    def cancel(self) -> Cancelled:
        """Cancel the unfinished trainings, and any model activation in progress."""
        return self._api.send_request(Cancelled, "POST", "cancel")

    def models(self) -> list[ModelInfo]:
        """Return all of the collection's models."""
        models, after = [], 0
        while after is not None:
            page = self._api.send_request(ModelPage, "GET", "models", params={"after": after})
            models, after = models + page.models, page.next
        return models

    def activate(self, number: int, *, wait: bool = True) -> ModelInfo:
        """Activate the model `number`. It first places the images that it has not placed yet."""
        return workflows.activate_model(self._api, number, wait)

    def export_model(self, file: StrPath, number: int | None = None) -> ModelCard:
        """Write the model `number`, by default the active one, to `file`. It contains no image or respondent id."""
        if number is None:
            active_model = self._api.send_request(Status, "GET", "status").model
            if active_model is None:
                raise ConflictError(
                    "the collection has no active model. Train one, or give a model's number."
                )
            number = active_model.number
        data = self._api.send("GET", f"models/{number:d}/file")
        write_file(to_paths(file)[0], [data])
        return ModelCard.model_validate_json(data.split(b"\n", 2)[1])

    def import_model(self, file: StrPath, *, activate: bool = True, wait: bool = True) -> ModelInfo:
        """Add an exported model to the collection. With `activate`, it places the collection and becomes active."""
        with open_model_part(file) as part:
            model = self._api.send_request(
                ModelInfo, "POST", "models", files={"file": part}, data={"activate": activate}
            )
        return follow_activation(self._api, model, wait) if activate else model

    def compare(
        self,
        first: int,
        second: int,
        images: str | Iterable[str] = (),
        *,
        sample: int = 8,
        k: int = 5,
        html: StrPath | None = None,
    ) -> Comparison:
        """Return two models' metrics, and each model's neighbours of `images` or, by default, of `sample` images."""
        request = {"first": first, "second": second, "sample": sample, "k": k, "page": html is not None}
        request["images"] = [make_printable(str(name)) for name in to_list(images)]
        result = self._api.send_request(Comparison, "POST", "comparison", json=request)
        if html is not None:
            write_file(to_paths(html)[0], [(result.page or "").encode()])
        return result.model_copy(update={"page": None})

    def place(self, images: Paths, *, model: StrPath | None = None, out: StrPath | None = None) -> Placements:
        """Return coordinates for image files and directories, under the active model or the exported file `model`.

        Nothing is stored. `out` is a file to write the placements to, in one of the formats of `export`.
        """
        write_placements = None if out is None else create_placements_writer(to_paths(out)[0])
        scan = find_uploadable_images(images, "")
        placements, failures = [], list(scan.refused)
        for batch in iter_upload_batches(scan.files):
            result = self._place_batch(batch, model)
            placements += result.placements
            failures += result.failed
            self._api.report_progress(
                "Placing", len(placements) + len(failures) - len(scan.refused), len(scan.files)
            )
        if write_placements and placements:
            write_placements(placements)
        return Placements(placements=placements, failed=failures)

    def _place_batch(self, batch: dict[str, Path], model: StrPath | None) -> Placements:
        with open_multipart(batch) as request:
            if model is None:
                return self._api.send_request(Placements, "POST", "place", **request)
            with open_model_part(model) as part:
                request["files"].append(("model", part))
                return self._api.send_request(Placements, "POST", "/place", **request)

    def evaluate(
        self,
        table: Any,
        *,
        kind: ImportKind | None = None,
        model: int | None = None,
        names: StrPath | None = None,
        **options: Any,
    ) -> Evaluation:
        """Score a model on a file, DataFrame or array of new judgments. `options` are those of `import_table`."""
        options_json = json.dumps({name: value for name, value in options.items() if value is not None})
        with open_multipart(to_table_files(table), options=options_json, kind=kind, model=model) as request:
            request["files"] += build_names_file_parts(names)
            return self._api.send_request(Evaluation, "POST", "evaluations", **request)

    def search(
        self,
        image: StrPath,
        k: int = 5,
        *,
        tags: Strings = (),
        where: Conditions = (),
        distinct: str | None = None,
        model: int | None = None,
        closer: Strings = (),
    ) -> Neighbours:
        """Return the `k` stored images nearest to the file `image`.

        An inactive `model` searches its anchors. The query is moved towards the stored images in `closer`.

        Only images that have all of `tags` and satisfy all of `where` are returned. `where` is one or more
        conditions such as "price=10..20", or a mapping from each column to a value or a list of values. Of the
        images that share a value in the column `distinct`, only the nearest is returned.
        """
        inputs, fields = {("file", "name"): to_paths(image)[0]}, build_search_fields(k, tags, where, distinct)
        return post_images(
            self._api, Neighbours, "search", inputs, model=model, closer=to_list(closer), **fields
        )

    def search_region(
        self,
        image: StrPath,
        region: Box | Sequence[float] | StrPath,
        k: int = 5,
        *,
        tags: Strings = (),
        where: Conditions = (),
        distinct: str | None = None,
    ) -> Neighbours:
        """Return the `k` stored images nearest to a region of `image`.

        `region` is a box (left, top, right, bottom), or a mask file whose white pixels select the region.
        """
        if isinstance(region, Box):
            region = str(region)
        elif not isinstance(region, str | os.PathLike):
            region = ",".join(map(str, region))
        elif "," not in os.fspath(region):
            region = to_paths(region)[0]
        inputs = {("file", "name"): image, ("mask", "box"): region}
        return post_images(
            self._api, Neighbours, "search/region", inputs, **build_search_fields(k, tags, where, distinct)
        )

    def neighbours(
        self,
        name: str,
        k: int = 5,
        *,
        tags: Strings = (),
        where: Conditions = (),
        distinct: str | None = None,
    ) -> Neighbours:
        """Return the `k` stored images nearest to the stored image `name`."""
        path = f"neighbours/{quote(normalize_image_name(name))}"
        return self._api.send_request(
            Neighbours, "GET", path, params=build_search_fields(k, tags, where, distinct)
        )

    def neighbours_of(
        self,
        names: Strings,
        k: int = 5,
        *,
        tags: Strings = (),
        where: Conditions = (),
        distinct: str | None = None,
    ) -> Searches:
        """Return the neighbours of each image in `names`. An unknown or unplaced name is listed in `failed`."""
        fields, remaining_names, results, failures = (
            build_search_fields(k, tags, where, distinct),
            iter(to_list(names)),
            [],
            [],
        )
        fields["tags"] = fields.pop("tag")
        while batch := list(
            islice(remaining_names, max(1, min(limits.MAX_SEARCH_NAMES, limits.MAX_SEARCH_HITS // max(k, 1))))
        ):
            response = self._api.send_request(
                Searches, "POST", "neighbours", json=fields | {"names": list(map(str, batch))}
            )
            results += response.results
            failures += response.failed
        return Searches(results=results, failed=failures)

    def explain(
        self,
        image: StrPath,
        *,
        dimension: str | None = None,
        tag: str | None = None,
        like: StrPath | None = None,
        out: StrPath | None = None,
    ) -> Explanation:
        """Return each cell's contribution to `dimension`, `tag`, the similarity to `like`, or else the position.

        With `out`, the heat map is drawn over the image and written to that PNG file.

        `image` and `like` are files if they exist or are written as paths, and otherwise names of stored images.
        """
        if out is not None and not os.fspath(out).lower().endswith(".png"):
            raise InputError(f"{out}: the name must end in .png.")
        inputs = {("file", "name"): image, ("like_file", "like_name"): like}
        explanation = post_images(
            self._api, Explanation, "explain", inputs, dimension=dimension, tag=tag, draw=out is not None
        )
        if out is not None:
            write_file(to_paths(out)[0], [b64decode(explanation.png or "")])
        return explanation.model_copy(update={"png": None})

    def export(
        self,
        file: StrPath,
        what: ExportContent = "placements",
        *,
        model: int | None = None,
        images: str | Iterable[str] | None = None,
        names: StrPath | None = None,
    ) -> ExportResult:
        """Write an export to `file`, in the format that its extension names.

        It covers every image or, in the given order, `images` or the images that the file `names` lists.
        """
        (path,) = to_paths(file)
        params = {"what": what, "format": get_export_format(path)} | (
            {} if model is None else {"model": model}
        )
        files = build_image_names_parts(
            None if images is None else map(str, to_list(images))
        ) + build_names_file_parts(names)
        method, route = ("POST", "export/chosen") if files else ("GET", "export")
        with self._api.stream(method, route, params=params, files=files or None) as response:
            write_file(path, response.iter_bytes())
        return ExportResult(file=str(path), warning=response.headers.get(WARNING_HEADER))

    def report(self, html: StrPath | None = None) -> Report:
        """Return the active model's report. With `html`, write its page there and a `tables` directory beside it."""
        report = self._api.send_request(Report, "GET", "report")
        if html is not None:
            download_report(self._api, Path(html).expanduser(), Selection(model=report.model))
        return report

    def ask(self, question: str, **settings: Any) -> StudyInfo:
        """Start a study, whose link `kinspace serve` serves. `settings` are fields of `StudyRequest`."""
        return self._api.send_request(StudyInfo, "POST", "studies", json={"question": question} | settings)

    def studies(self) -> list[StudyInfo]:
        """Return the collection's studies."""
        return TypeAdapter(list[StudyInfo]).validate_json(self._api.send("GET", "studies"))

    def revoke(self, study: int) -> StudyInfo:
        """Disable the link of `study`. Its answers are kept."""
        return self._api.send_request(StudyInfo, "DELETE", f"studies/{study:d}")

    def export_answers(self, study: int, file: StrPath) -> None:
        """Write the answers of `study` to `file`: as a workbook if its name ends in `.xlsx`, otherwise as CSV."""
        path = Path(file).expanduser()
        format = "xlsx" if path.suffix.lower() == ".xlsx" else "csv"
        write_file(path, [self._api.send("GET", f"studies/{study:d}/answers.{format}")])

    def create_token(self, label: str = "") -> NewToken:
        """Create a token that may only search this collection. Only the returned value contains it."""
        return self._api.send_request(NewToken, "POST", "tokens", json={"label": label})

    def tokens(self) -> list[TokenInfo]:
        """Return the collection's search tokens."""
        return TypeAdapter(list[TokenInfo]).validate_json(self._api.send("GET", "tokens"))

    def revoke_token(self, id: int) -> TokenInfo:
        """Revoke the search token `id`."""
        return self._api.send_request(TokenInfo, "DELETE", f"tokens/{id:d}")
