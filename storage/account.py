"""Read access to a user's own S3 account, with AWS's default credential chain. It never uses Kinspace's keys."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import botocore.session
import urllib3
from botocore import exceptions
from botocore.config import Config

from ..core.errors import ForbiddenError, KinspaceError, SetupError, UnavailableError
from ..core.schemas.sources import Access
from .object_store import ObjectDownload, ObjectSummary, translate_s3_error

_CHUNK_BYTES = 2**20
_RECONNECT_INTERVAL_SECONDS = 2
_OUTAGE_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)
# The messages of these errors only name a setting. Others may quote a credential provider's response.
_SAFE_MESSAGE_ERRORS = (
    exceptions.ProfileNotFound,
    exceptions.PartialCredentialsError,
    exceptions.InvalidConfigError,
    exceptions.ConfigParseError,
    exceptions.UnauthorizedSSOTokenError,
    exceptions.InvalidRegionError,
    FileNotFoundError,
)


class S3Account:
    """An `ObjectReader` for the endpoint, region and profile of one `Access`."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._lock = threading.Lock()
        self._client: Any = None
        self._client_created_at = 0.0

    def get_endpoint_url(self, bucket: str) -> str:
        """Return the effective endpoint URL, which may also come from a profile or the environment."""
        with self._use_client(bucket) as client:
            return client.meta.endpoint_url

    def iter_objects(self, bucket: str, prefix: str, after: str = "") -> Iterator[ObjectSummary]:
        """Yield the objects under `prefix` whose keys follow `after`, in key order."""
        with self._use_client(bucket) as client:
            request = {"Bucket": bucket, "Prefix": prefix} | ({"StartAfter": after} if after else {})
            for page in client.get_paginator("list_objects_v2").paginate(**request):
                # Any web page parses as an empty listing, which would imply that every object was deleted.
                if "IsTruncated" not in page:
                    raise SetupError(
                        f"cannot use {self._describe_bucket(bucket)}: the response is not an S3 listing."
                    )
                for summary in page.get("Contents", ()):
                    yield ObjectSummary(
                        summary["Key"], summary.get("ETag", "").strip('"'), summary.get("Size", 0)
                    )

    @contextmanager
    def download(self, bucket: str, key: str) -> Iterator[ObjectDownload]:
        """Yield the object `key` as a stream, which is closed when the block exits."""
        with self._use_client(bucket) as client:
            response = client.get_object(Bucket=bucket, Key=key)

        def iter_chunks() -> Iterator[bytes]:
            with self._use_client(bucket):
                yield from response["Body"].iter_chunks(_CHUNK_BYTES)

        with closing(response["Body"]):
            yield ObjectDownload(
                response.get("ETag", "").strip('"'), response.get("ContentLength", 0), iter_chunks()
            )

    @contextmanager
    def _use_client(self, bucket: str) -> Iterator[Any]:
        """Yield the botocore client, creating it if needed, and translate every error of the block."""
        try:
            with self._lock:
                if self._client is None:
                    self._client, self._client_created_at = self._create_client(), time.monotonic()
                client = self._client
            yield client
        except KinspaceError:
            raise
        except Exception as error:
            # Credential providers raise errors of any class.
            translated = _translate_error(error, self._describe_bucket(bucket))
            # botocore renews a role's keys but reads its configuration files once, and they may have been fixed.
            is_configuration_error = isinstance(translated, SetupError | ForbiddenError)
            if (
                is_configuration_error
                and time.monotonic() - self._client_created_at > _RECONNECT_INTERVAL_SECONDS
            ):
                with self._lock:
                    self._client = None
            raise translated from None

    def _create_client(self) -> Any:
        session = botocore.session.Session(profile=self._access.profile)
        # The default also applies to the client that assumes a role. Jobs and listings have their own retries.
        session.set_default_client_config(
            Config(
                connect_timeout=3,
                read_timeout=20,
                retries={"mode": "standard", "total_max_attempts": 3},
                max_pool_connections=64,
                response_checksum_validation="when_required",
            )
        )
        # botocore ignores AWS_REGION, which is the one that ECS and EKS set.
        region = self._access.region or os.environ.get("AWS_REGION") or None
        return session.create_client("s3", region_name=region, endpoint_url=self._access.endpoint)

    def _describe_bucket(self, bucket: str) -> str:
        endpoint, profile = self._access.endpoint, self._access.profile
        return (
            f"the bucket {bucket}"
            + (f" at {endpoint}" if endpoint else "")
            + (f" with the profile {profile}" if profile else "")
        )


def _translate_error(error: Exception, location: str) -> KinspaceError:
    """Return the KinspaceError for `error`, with no credentials in its message. `location` describes the bucket."""
    if isinstance(error, exceptions.ClientError):
        details = error.response.get("Error", {})
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        is_download = error.operation_name == "GetObject"
        return translate_s3_error(location, status, details.get("Code"), details.get("Message"), is_download)
    if isinstance(error, _OUTAGE_ERRORS):
        return UnavailableError(f"{location} does not answer ({type(error).__name__}).")
    if isinstance(error, exceptions.NoCredentialsError):
        return SetupError(
            f"cannot use {location}: no AWS credentials were found. docs/sources.md says where they are looked for."
        )
    if isinstance(error, _SAFE_MESSAGE_ERRORS):
        return SetupError(f"cannot use {location}: {str(error).rstrip('.')}.")
    return SetupError(f"cannot use {location}: check its credentials and endpoint ({type(error).__name__}).")
