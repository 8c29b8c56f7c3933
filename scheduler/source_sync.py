"""Keeping collections synchronized with their watched sources.

Listings are the source of truth, and bucket notifications only reduce the delay. Each source has its own thread, so
that a slow or unreachable one delays no other.
"""

import threading
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

import numpy as np
from sqlalchemy import select, update
from sqlalchemy.orm import Session

from ..core.errors import KinspaceError, SetupError, UnavailableError, describe_error
from ..db.images import end_uploads, get_images_by_name
from ..db.models import lock_collection
from ..db.sources import (
    delete_orphaned_images,
    delete_source_files,
    get_last_file_id,
    get_source_configuration,
    iter_file_versions,
    read_file_versions,
)
from ..db.tables import Source, SourceFile
from ..formats.images.discovery import make_printable
from ..service.context import AppContext
from ..service.faults import log_failure
from ..service.ingestion import register_images
from ..service.pictures import store_source_fingerprints, transfer_judgments_to_copies
from ..service.source_files import FetchedFile, fetch_source_files, iter_entry_batches, open_source_reader
from ..storage.sources import SKIPPED_VERSION, BucketReader, SourceEntry

_BATCH_SIZE = 1000
_MIN_STABLE_SECONDS = 1
_MAX_UNGUARDED_DELETIONS = 3
_ROWS_PER_QUERY = 20_000

_MIN_SCAN_INTERVAL_SECONDS = 1
_IDLE_INTERVAL_FACTOR = 10
_MIN_RECONNECT_SECONDS = 2
_MAX_RECONNECT_SECONDS = 3600


class SourceSynchronizer:
    """Synchronizes a collection with one source, and calls `on_change` after ingesting files."""

    def __init__(self, context: AppContext, source: Source, on_change: Callable[[], None]) -> None:
        self._context, self._source, self._on_change = context, source, on_change
        self.reader = open_source_reader(context, source)
        self._ingestion_lock = threading.Lock()
        self._first_seen_times: dict[tuple[str, str], float] = {}
        self._access_error: str | None = None

    def scan_source(self, stop_event: threading.Event) -> bool:
        """Ingest the new and changed files, and remove the deleted ones. Return True if any file was read."""
        with self._context.database.begin_read() as session:
            source = session.get(Source, self._source.id)
            last_file_id = get_last_file_id(session, self._source.id)
        if source is None:
            return False
        seen_ids, has_ingested = array("q"), False
        self._access_error = None
        try:
            for batch in iter_entry_batches(
                self._filter_stable_entries(self._iter_changed_entries(seen_ids, stop_event)),
                self._source.in_place,
            ):
                has_ingested |= self.ingest_entries(batch)
            cause = (
                None if stop_event.is_set() else self._apply_deletions(seen_ids, last_file_id, source.prune)
            )
            has_pruned = source.prune and not stop_event.is_set()
            cause = cause or self._access_error
            has_ingested |= self._source.in_place and store_source_fingerprints(self._context, source.id)
        except (SetupError, UnavailableError) as error:
            cause, has_pruned = make_printable(str(error)), False
        if cause != source.cause or has_pruned:
            values = {"cause": cause} | ({"prune": False} if has_pruned else {})
            with self._context.database.begin_write() as session:
                session.execute(update(Source).where(Source.id == source.id).values(values))
        return has_ingested

    def ingest_entries(self, entries: Sequence[SourceEntry]) -> bool:
        """Ingest those of `entries` that are new or changed. Return True if any of those was accessible."""
        source = self._source
        with self._ingestion_lock:
            if not (entries := self._filter_changed_entries(entries, array("q"))):
                return False
            fetched_files = fetch_source_files(
                self._context, self.reader, entries, source.prefix, source.in_place
            )
            # Inaccessible files are not recorded, so every listing retries them.
            access_errors = [
                make_printable(f"{file.entry.path}: {file.cause}")
                for file in fetched_files
                if file.is_access_denied
            ]
            self._access_error = self._access_error or next(iter(access_errors), None)
            self._register_files([file for file in fetched_files if not file.is_access_denied])
            self._on_change()
            names = [file.name for file in fetched_files if file.digest]
            transfer_judgments_to_copies(self._context, source.collection_id, names)
        return len(access_errors) < len(entries)

    def _iter_changed_entries(self, seen_ids: array, stop_event: threading.Event) -> Iterator[SourceEntry]:
        """Yield the source's new and changed entries, and append the ids of its recorded files to `seen_ids`.

        If the listing fails with SetupError, the entries before the failure are still ingested.
        """
        entries = self.reader.iter_entries()
        while not stop_event.is_set():
            page: list[SourceEntry] = []
            try:
                page.extend(islice(entries, _BATCH_SIZE))
            except SetupError:
                for batch in iter_entry_batches(
                    self._filter_stable_entries(iter(self._filter_changed_entries(page, seen_ids)))
                ):
                    self.ingest_entries(batch)
                raise
            if not page:
                return
            yield from self._filter_changed_entries(page, seen_ids)

    def _filter_changed_entries(self, entries: Sequence[SourceEntry], seen_ids: array) -> list[SourceEntry]:
        """Return those of `entries` that are new or changed, and append the ids of the recorded ones to `seen_ids`."""
        paths = [make_printable(entry.path) for entry in entries]
        with self._context.database.begin_read() as session:
            recorded_files = read_file_versions(session, self._source.id, paths)
        seen_ids.extend(file_id for file_id, _ in recorded_files.values())
        return [
            entry
            for path, entry in zip(paths, entries, strict=True)
            if path not in recorded_files or recorded_files[path][1] != entry.version
        ]

    def _filter_stable_entries(self, entries: Iterator[SourceEntry]) -> Iterator[SourceEntry]:
        """Yield `entries`, except recently written files not yet observed unchanged for `_MIN_STABLE_SECONDS`.

        That duration is measured on this machine's monotonic clock, not on the file system's.
        """
        now = time.monotonic()
        for entry in entries:
            if entry.age_seconds < self._context.settings.write_seconds:
                first_seen = self._first_seen_times.setdefault((entry.path, entry.version), now)
                if now - first_seen < _MIN_STABLE_SECONDS:
                    continue
            yield entry
        self._first_seen_times = {
            key: first_seen
            for key, first_seen in self._first_seen_times.items()
            if now - first_seen < _MIN_STABLE_SECONDS
        }

    def _register_files(self, fetched_files: list[FetchedFile]) -> None:
        """Record `fetched_files`, register their images, and delete the images that they no longer provide."""
        digests = {file.name: file.digest for file in fetched_files if file.digest}
        retry_on_decode_error = any(
            file.entry.age_seconds < self._context.settings.write_seconds for file in fetched_files
        )
        with self._context.database.begin_write() as session:
            collection = lock_collection(session, self._source.collection_id)
            if not self._is_current(session):
                end_uploads(session, digests.values(), used_digests=set())
                return
            # A changed file gets a new id, so that a listing that began earlier cannot report it as missing.
            recorded_files = read_file_versions(
                session, self._source.id, [make_printable(file.entry.path) for file in fetched_files]
            )
            previous_images = delete_source_files(
                session, [file_id for file_id, _ in recorded_files.values()]
            )
            # If a file's bytes are unchanged and its image is absent, the user removed that image.
            unchanged_names = {name for name, digest in digests.items() if (name, digest) in previous_images}
            removed_names = (
                unchanged_names - get_images_by_name(session, collection.id, sorted(unchanged_names)).keys()
            )
            accepted_digests = {name: digest for name, digest in digests.items() if name not in removed_names}
            end_uploads(session, set(digests.values()) - set(accepted_digests.values()), used_digests=set())
            receipts = register_images(
                session,
                collection,
                accepted_digests,
                lambda image: (image.name, image.digest) in previous_images,
                self._source.in_place,
                retry_on_decode_error=retry_on_decode_error,
            )
            for file in fetched_files:
                is_refused = (
                    file.digest is not None
                    and file.name in accepted_digests
                    and receipts[file.name].status == "refused"
                )
                session.add(
                    SourceFile(
                        source_id=self._source.id,
                        path=make_printable(file.entry.path),
                        file_version=file.entry.version,
                        name=file.name,
                        digest=None if is_refused else file.digest,
                        cause="a different image has this name. Watch with --prefix."
                        if is_refused
                        else file.cause,
                    )
                )
            delete_orphaned_images(session, collection, previous_images)

    def _apply_deletions(self, seen_ids: array, last_file_id: int, prune: bool) -> str | None:
        """Remove the recorded files that are not in `seen_ids`, with their images.

        If so many are missing that the disk may be unmounted, and `prune` is false, remove nothing and return the
        cause.
        """
        missing_ids, image_count, missing_count = self._find_missing_files(seen_ids, last_file_id)
        if not prune and (
            1 < missing_count == image_count or missing_count > max(_MAX_UNGUARDED_DELETIONS, image_count / 2)
        ):
            return (
                f"{missing_count:,} of its {image_count:,} files are missing, and their images are kept in case that is "
                "a fault. To remove them, run `kinspace watch` on it with --prune."
            )
        for start in range(0, len(missing_ids), _BATCH_SIZE):
            with self._context.database.begin_write() as session:
                collection = lock_collection(session, self._source.collection_id)
                if self._is_current(session):
                    delete_orphaned_images(
                        session,
                        collection,
                        delete_source_files(session, missing_ids[start : start + _BATCH_SIZE].tolist()),
                    )
        return None

    def _find_missing_files(self, seen_ids: array, last_file_id: int) -> tuple[array, int, int]:
        """Return the ids not in `seen_ids`, the count of possible image files, and how many of those are missing.

        It uses eight bytes of memory per file, plus one batch of rows.
        """
        seen_ids.append(last_file_id + 1)
        sorted_seen_ids = np.frombuffer(seen_ids, np.int64)
        sorted_seen_ids.sort()
        missing_ids, image_count, missing_count, after_id = array("q"), 0, 0, 0
        while True:
            with self._context.database.begin_read() as session:
                files = list(
                    iter_file_versions(session, self._source.id, after_id, last_file_id, _ROWS_PER_QUERY)
                )
            if not files:
                return missing_ids, image_count, missing_count
            file_ids = np.array([file_id for file_id, _ in files])
            # The presence or absence of a sidecar file is no evidence about the images.
            may_be_image = np.array([version != SKIPPED_VERSION for _, version in files])
            is_missing = sorted_seen_ids[np.searchsorted(sorted_seen_ids, file_ids)] != file_ids
            missing_ids.extend(file_ids[is_missing].tolist())
            image_count, missing_count, after_id = (
                image_count + int(may_be_image.sum()),
                missing_count + int(may_be_image[is_missing].sum()),
                files[-1][0],
            )

    def _is_current(self, session: Session) -> bool:
        """Return True if the source's configuration is the same as when this synchronizer was created."""
        source = session.get(Source, self._source.id)
        return source is not None and get_source_configuration(source) == get_source_configuration(
            self._source
        )


class SourceWatchers:
    """The threads that synchronize the watched sources, one per source."""

    def __init__(self, context: AppContext, on_change: Callable[[], None]) -> None:
        self._context, self._on_change = context, on_change
        self._threads: dict[object, tuple[threading.Event, threading.Thread]] = {}

    def sync_threads(self, is_active: bool = True) -> None:
        """Start and stop threads to match the watched sources. If `is_active` is false, stop all of them."""
        sources = {}
        if is_active:
            with self._context.database.begin_read() as session:
                sources = {
                    get_source_configuration(source): source
                    for source in session.scalars(select(Source).where(Source.watched))
                }
        for configuration in self._threads.keys() - sources.keys():
            self._threads.pop(configuration)[0].set()
        for configuration in sources.keys() - self._threads.keys():
            stop_event = threading.Event()
            thread = threading.Thread(
                target=self._watch_source, args=(sources[configuration], stop_event), daemon=True
            )
            self._threads[configuration] = stop_event, thread
            thread.start()

    def close(self) -> None:
        """Stop all the threads, and wait up to five seconds for each."""
        threads = [thread for _, thread in self._threads.values()]
        self.sync_threads(False)
        for thread in threads:
            thread.join(5)

    def _watch_source(self, source: Source, stop_event: threading.Event) -> None:
        """Scan `source` repeatedly until `stop_event` is set."""
        synchronizer = None
        while not stop_event.is_set():
            start_time, has_ingested = time.monotonic(), True
            try:
                if synchronizer is None:
                    synchronizer = SourceSynchronizer(self._context, source, self._on_change)
                    if isinstance(synchronizer.reader, BucketReader) and not source.access:
                        subscribe = partial(synchronizer.reader.iter_new_entries, self._context.s3)
                        threading.Thread(
                            target=_consume_notifications,
                            args=(subscribe, synchronizer.ingest_entries, stop_event),
                            daemon=True,
                        ).start()
                has_ingested = synchronizer.scan_source(stop_event)
            except Exception as error:
                log_failure(error)
                self._record_cause(source, error)
            # Listing an unchanged source takes at most a tenth of the thread's time.
            stop_event.wait(
                max(
                    _MIN_SCAN_INTERVAL_SECONDS,
                    0 if has_ingested else _IDLE_INTERVAL_FACTOR * (time.monotonic() - start_time),
                )
            )

    def _record_cause(self, source: Source, error: Exception) -> None:
        """Show in `status` an error that `scan_source` did not handle. The next complete scan clears it."""
        cause = make_printable(self._context.settings.redact(describe_error(error)))
        with suppress(UnavailableError), self._context.database.begin_write() as session:
            session.execute(update(Source).where(Source.id == source.id).values(cause=cause))


def _consume_notifications(
    subscribe: Callable[[], Iterator[SourceEntry]], ingest: Callable[..., object], stop_event: threading.Event
) -> None:
    """Pass each entry from `subscribe()` to `ingest` until `stop_event` is set, reconnecting with backoff."""
    delay_seconds = _MIN_RECONNECT_SECONDS
    while not stop_event.is_set():
        # The listings find any object that this misses, and report any error.
        with suppress(KinspaceError, ValueError):
            for entry in subscribe():
                if stop_event.is_set():
                    return
                delay_seconds = _MIN_RECONNECT_SECONDS
                ingest([entry])
        stop_event.wait(delay_seconds)
        # The backoff limits requests to a server without notifications, such as AWS.
        delay_seconds = min(2 * delay_seconds, _MAX_RECONNECT_SECONDS)
