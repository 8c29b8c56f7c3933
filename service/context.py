"""The application context: the settings, database, object store and caches that a process shares."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import BinaryIO, Protocol

from sqlalchemy import select

from ..core import limits, serialization
from ..core.errors import ForbiddenError, InputError, NotFoundError, SetupError, UnavailableError
from ..core.limits import check_file_size
from ..core.schemas.sources import Access, parse_stored_access
from ..core.settings import Settings
from ..db.engine import Database
from ..db.features import get_vector_sets
from ..db.models import find_collection, get_collection
from ..db.pictures import LOST_IMAGE_CAUSE
from ..db.schema import ensure_schema, upgrade_schema
from ..db.search import searcher
from ..db.sources import list_objects_with_digest
from ..db.tables import Extractor
from ..features import imported
from ..models import artifacts, extractor_spec
from ..models import recipe as recipe_module
from ..storage import account
from ..storage import s3 as s3_module
from ..storage.object_store import FileSystemStore, ObjectReader, ObjectStore, get_image_key, get_model_key
from ..storage.sources import BucketReader

_MODEL_CACHE_SIZE = 4
_SEARCHER_CACHE_SIZE = 64
_S3_READER_CACHE_SIZE = 32


@dataclass(frozen=True)
class Upload:
    """A named, seekable file that a user sent."""

    name: str
    file: BinaryIO

    def read(self, max_bytes: int) -> bytes:
        """Return the file's content. Raise LimitError if it is larger than `max_bytes`."""
        check_file_size(self.file.seek(0, 2), max_bytes)
        self.file.seek(0)
        return self.file.read()


class Runtime(Protocol):
    """The part of the scheduler that use cases call. `scheduler.runtime` has the embedded and the cluster version."""

    def wake(self) -> None:
        """Trigger the immediate dispatch of new jobs."""

    def ensure_running(self) -> None:
        """Make sure that some process is executing jobs."""

    def start_background_tasks(self) -> None:
        """Start watching sources and retraining, until the context is closed."""

    def has_external_worker(self) -> bool:
        """Return True if another process finishes the work that this one leaves."""
        ...

    def close(self) -> None:
        """Stop the background tasks and release the runtime's resources."""


type RuntimeFactory = Callable[[AppContext], Runtime]


class AppContext:
    """The resources of one process, which the use cases take as their first argument.

    `create_runtime` is called when a use case first needs the scheduler. Workers pass None.
    """

    def __init__(self, settings: Settings, create_runtime: RuntimeFactory | None = None) -> None:
        self.settings, self._create_runtime = settings, create_runtime
        self.database = Database(settings)
        self.get_s3_reader = lru_cache(maxsize=_S3_READER_CACHE_SIZE)(self._open_s3_reader)
        # Stored extractor specs and models are immutable, so these caches need no invalidation.
        self.get_extractor_spec = lru_cache(maxsize=None)(self._read_extractor_spec)
        self.load_extractor = lru_cache(maxsize=None)(
            lambda extractor_id: self.get_extractor_spec(extractor_id).load(settings)
        )
        self.load_model = lru_cache(maxsize=_MODEL_CACHE_SIZE)(self._read_model)
        self.load_tagger = lru_cache(maxsize=_MODEL_CACHE_SIZE)(self._read_tagger)
        self.get_searcher = lru_cache(maxsize=_SEARCHER_CACHE_SIZE)(self._create_searcher)

    @cached_property
    def runtime(self) -> Runtime:
        """The scheduler runtime, created on first use."""
        assert self._create_runtime is not None, "this context was opened without create_runtime"
        return self._create_runtime(self)

    def close(self) -> None:
        """Close the runtime, if it was created, and the database."""
        if "runtime" in vars(self):
            self.runtime.close()
        self.database.close()

    def _create_searcher(self, collection_name: str) -> searcher.NeighbourSearcher:
        """Return an empty searcher. Raise NotFoundError if no collection is named `collection_name`."""
        # An unknown name must not evict another collection's index from the cache.
        with self.database.begin_read() as session:
            get_collection(session, collection_name)
        return searcher.NeighbourSearcher()

    @cached_property
    def s3(self) -> s3_module.S3Client:
        """The client of the S3 server that KINSPACE_S3_* configures."""
        return s3_module.S3Client(self.settings)

    @cached_property
    def store(self) -> ObjectStore:
        """The object store: a bucket on a cluster, and otherwise a local directory."""
        if not self.settings.is_cluster:
            return FileSystemStore(self.settings.home / "objects")

        return s3_module.BucketStore(self.s3, self.settings.s3_bucket)

    def _open_s3_reader(self, access: Access | None) -> ObjectReader:
        """Return an S3 client for `access`, or the client of KINSPACE_S3_* if it is None."""
        if access is None:
            return self.s3

        return account.S3Account(access)

    def read_image_bytes(self, digest: str, on_size: Callable[[int], None] = lambda size: None) -> bytes:
        """Return an image's bytes from the object store or an in-place source. Raise NotFoundError if neither has them.

        `on_size` is called with 0 before the sources are tried, and then with each object's size before it is read.
        """
        with suppress(NotFoundError):
            return self.store.get(get_image_key(digest))
        on_size(0)
        return read_in_place(self, digest, on_size)

    def resolve_recipe(self, collection_name: str, text: str) -> tuple[recipe_module.Recipe, list[int]]:
        """Parse the recipe `text`, and return it with the ids of its extractors.

        Weights are downloaded here, before the caller changes anything.
        """
        recipe = recipe_module.read_recipe(text)
        extractor_ids = [
            self._get_latest_vector_version(collection_name, feature.name)
            if isinstance(feature, imported.Imported)
            else self.register_extractor(extractor_spec.ExtractorSpec.from_extractor(feature, self.settings))
            for feature in recipe.features
        ]
        block_names = [
            name for extractor_id in extractor_ids for name in self.get_extractor_spec(extractor_id).probe
        ]
        if duplicate_names := [name for name in block_names if block_names.count(name) > 1]:
            raise InputError(
                f'two of the recipe\'s features are called "{duplicate_names[0]}". Give one another name.'
            )
        recipe.check_blocks(
            {
                name: block.ndim > 1
                for extractor_id in extractor_ids
                for name, block in self.get_extractor_spec(extractor_id).probe.items()
            }
        )
        return recipe, extractor_ids

    def _get_latest_vector_version(self, collection_name: str, name: str) -> int:
        """Return the extractor id of the latest version of the imported vector set `name`."""
        with self.database.begin_read() as session:
            collection = find_collection(session, collection_name)
            sets_by_name = get_vector_sets(session, collection.id) if collection else {}
        if name not in sets_by_name:
            hint = "Add the images, then run `kinspace import features FILE`."
            raise InputError(
                f'the collection "{collection_name}" has no imported features named "{name}". '
                + (f"It has: {', '.join(sorted(sets_by_name))}." if sets_by_name else hint)
            )
        return sets_by_name[name].versions[-1]

    def register_extractor(self, spec: extractor_spec.ExtractorSpec) -> int:
        """Return the extractor id under which this process stores features for `spec`, inserting a row if needed.

        `spec` must have been computed in this process.
        """
        query = select(Extractor.id).where(Extractor.identity == spec.identity).order_by(Extractor.id)
        with self.database.begin_read() as session:
            extractor_ids = session.scalars(query).all()
        for extractor_id in extractor_ids:
            if self.get_extractor_spec(extractor_id).is_reproduced(self.settings):
                return extractor_id
        with self.database.begin_write() as session:
            session.add(
                Extractor(identity=spec.identity, serialized_spec=serialization.serialize_model(spec))
            )
        # If another process inserted a row concurrently, both use the older row.
        return self.register_extractor(spec)

    def _read_extractor_spec(self, extractor_id: int) -> extractor_spec.ExtractorSpec:
        with self.database.begin_read() as session:
            return serialization.deserialize_model(
                extractor_spec.ExtractorSpec, session.get_one(Extractor, extractor_id).serialized_spec
            )

    def _read_model(self, key: str) -> artifacts.TrainedModel:
        return artifacts.load_trained_model(self.store.get(get_model_key(key)))

    def _read_tagger(self, key: str) -> artifacts.Tagger:
        return artifacts.load_artifact(artifacts.Tagger, self.store.get(get_model_key(key)))


def open_context(settings: Settings, create_runtime: RuntimeFactory) -> AppContext:
    """Return a context whose database has the current schema. An embedded database is migrated."""
    context = AppContext(settings, create_runtime)
    (ensure_schema if settings.is_cluster else upgrade_schema)(context.database)
    return context


def read_in_place(context: AppContext, digest: str, on_size: Callable[[int], None]) -> bytes:
    """Return the bytes of the first source object that still hashes to `digest`.

    `on_size` is called with each object's size before it is read. Any source failure is raised as a SetupError, so that
    a job waits and reports the cause.
    """
    with context.database.begin_read() as session:
        source_objects = list_objects_with_digest(session, digest)
    first_error = None
    for location, access, path in source_objects:
        try:
            reader = BucketReader(context.get_s3_reader(parse_stored_access(access)), location)
            with suppress(NotFoundError), reader.download(path) as download:
                if download.size <= limits.MAX_IMAGE_BYTES:
                    on_size(download.size)
                    data = b"".join(download.chunks)
                    if hashlib.sha256(data).hexdigest() == digest:
                        return data
        except (SetupError, UnavailableError, ForbiddenError) as error:
            first_error = first_error or SetupError(f"{location}/{path}: {error}")
    if source_objects:
        raise first_error or NotFoundError(LOST_IMAGE_CAUSE)
    raise NotFoundError("the image's stored bytes are missing. Add it again.")
