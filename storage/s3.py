"""The client of the S3 server that the KINSPACE_S3_* settings configure, and the object store in its bucket."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote_plus, urlsplit

import certifi
import urllib3
from minio import Minio
from minio.error import MinioException, S3Error

from ..core.errors import SetupError, UnavailableError
from ..core.settings import Settings
from .object_store import ObjectDownload, ObjectSummary, translate_s3_error


class S3Client:
    """A client of the configured S3 server that raises KinspaceErrors. It implements `ObjectReader`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        endpoint = urlsplit(settings.get_required("s3_endpoint"))
        if endpoint.path:
            raise SetupError("KINSPACE_S3_ENDPOINT must have no path. KINSPACE_S3_BUCKET names the bucket.")
        self._client = Minio(
            endpoint.netloc,
            settings.get_required("s3_access_key"),
            settings.get_required("s3_secret_key"),
            secure=endpoint.scheme == "https",
            region=settings.s3_region,
            # The library's default is a five-minute timeout with five retries. Jobs and clients retry themselves.
            http_client=urllib3.PoolManager(
                timeout=urllib3.Timeout(connect=3, read=20),
                retries=urllib3.Retry(total=1),
                maxsize=32,
                ca_certs=os.environ.get("SSL_CERT_FILE") or certifi.where(),
            ),
        )

    @contextmanager
    def use_client(self, bucket: str, reads_source_object: bool = False) -> Iterator[Minio]:
        """Yield the MinIO client, and translate the block's errors into redacted ones that name `bucket`."""
        location = f"the bucket {bucket} at {self._settings.s3_endpoint}"
        try:
            yield self._client
        except S3Error as error:
            message = self._settings.redact(error.message or "")
            raise translate_s3_error(
                location, error.response.status, error.code, message, reads_source_object
            ) from None
        except (MinioException, urllib3.exceptions.HTTPError) as error:
            reason = str(getattr(error, "reason", error)).rpartition(": ")[2][:200]
            raise UnavailableError(self._settings.redact(f"{location} does not answer: {reason}.")) from None

    def make_bucket(self, bucket: str) -> None:
        """Create `bucket` unless it exists."""
        with self.use_client(bucket) as client:
            try:
                if not client.bucket_exists(bucket):
                    client.make_bucket(bucket, self._settings.s3_region)
            except S3Error as error:
                if error.code != "BucketAlreadyOwnedByYou":
                    raise
            except ValueError as error:
                raise SetupError(f"{error}.") from error

    @contextmanager
    def open_object(
        self, bucket: str, key: str, reads_source_object: bool = False
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        """Yield the HTTP response for the object `key`, and release its connection when the block exits."""
        with self.use_client(bucket, reads_source_object) as client:
            response = client.get_object(bucket, key)
            try:
                yield response
            finally:
                response.close()
                response.release_conn()

    @contextmanager
    def download(self, bucket: str, key: str) -> Iterator[ObjectDownload]:
        """Yield a source's object `key` as a stream, without decoding its content encoding."""
        with self.open_object(bucket, key, reads_source_object=True) as response:
            etag, size = response.headers.get("ETag", ""), response.headers.get("Content-Length", 0)
            yield ObjectDownload(etag.strip('"'), int(size), response.stream(decode_content=False))

    def iter_objects(self, bucket: str, prefix: str, after: str = "") -> Iterator[ObjectSummary]:
        """Yield the objects under `prefix` whose keys follow `after`, in key order."""
        with self.use_client(bucket) as client:
            for summary in client.list_objects(bucket, prefix, recursive=True, start_after=after or None):
                yield ObjectSummary(
                    summary.object_name or "", (summary.etag or "").strip('"'), summary.size or 0
                )

    def iter_notifications(self, bucket: str, prefix: str) -> Iterator[ObjectSummary]:
        """Yield the objects under `prefix` as they are created.

        Only MinIO supports these notifications. For AWS, the library raises ValueError.
        """
        with (
            self.use_client(bucket) as client,
            client.listen_bucket_notification(bucket, prefix, events=("s3:ObjectCreated:*",)) as events,
        ):
            for event in events:
                for summary in (record["s3"]["object"] for record in event["Records"]):
                    yield ObjectSummary(
                        unquote_plus(summary["key"]), summary["eTag"].strip('"'), summary.get("size", 0)
                    )


class BucketStore:
    """An `ObjectStore` in an S3 bucket, which is created on the first write or listing."""

    def __init__(self, s3: S3Client, bucket: str) -> None:
        self._s3, self._bucket = s3, bucket
        self._has_bucket = False

    def put(self, key: str, data: bytes) -> None:
        """Upload `data` under `key`."""
        self._ensure_bucket()
        with self._s3.use_client(self._bucket) as client:
            client.put_object(self._bucket, key, io.BytesIO(data), len(data), part_size=64 * 2**20)

    def get(self, key: str) -> bytes:
        """Return the object at `key`. Raise NotFoundError if there is none."""
        with self._s3.open_object(self._bucket, key) as response:
            return response.read()

    def delete(self, key: str) -> None:
        """Delete the object at `key`, if it exists."""
        with self._s3.use_client(self._bucket) as client:
            client.remove_object(self._bucket, key)

    def list_keys(self, prefix: str) -> Iterator[str]:
        """Yield every key under `prefix`."""
        self._ensure_bucket()
        return (summary.key for summary in self._s3.iter_objects(self._bucket, prefix))

    def _ensure_bucket(self) -> None:
        if not self._has_bucket:
            self._s3.make_bucket(self._bucket)
            self._has_bucket = True
