"""The operator's settings, read from KINSPACE_* environment variables. docs/settings.md describes each."""

import os
import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import unquote

import platformdirs
from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from .errors import InputError, SetupError, format_validation_error

Precision = Literal["int8", "float32"]
Device = Literal["cpu", "cuda"]

_AWS_SECRET_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_CONTAINER_AUTHORIZATION_TOKEN")


class Settings(BaseSettings):
    """The validated values of the KINSPACE_* environment variables."""

    model_config = SettingsConfigDict(env_prefix="KINSPACE_", env_ignore_empty=True, frozen=True)

    home: Path = Path(".kinspace")
    cache: Path = Field(default_factory=lambda: platformdirs.user_cache_path("kinspace"))
    weights: Path | None = None
    precision: Precision | None = None
    device: Device | None = None
    workers: int | None = Field(default=None, ge=1, le=1024)
    lease_seconds: float = Field(default=10, gt=0)
    stall_seconds: float = Field(default=120, gt=0)
    write_seconds: float = Field(default=30, ge=0)
    retrain_seconds: float = Field(default=60, ge=0)

    url: str | None = None
    token: SecretStr | None = None
    allowed_sources: str = ""

    database_url: SecretStr | None = None
    broker_url: SecretStr | None = None
    s3_endpoint: str | None = None
    s3_access_key: SecretStr | None = None
    s3_secret_key: SecretStr | None = None
    s3_bucket: str = "kinspace"
    s3_region: str | None = None
    inbox: str | None = None
    index_from: int = Field(default=20_000, ge=1)
    flower_password: SecretStr | None = None
    flower_url: str | None = None

    @field_validator("url", "s3_endpoint", "flower_url")
    @classmethod
    def _validate_url(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", url):
            raise ValueError("give a URL such as http://127.0.0.1:8000, with no user or password in it.")
        return url and url.rstrip("/")

    @field_validator("token")
    @classmethod
    def _validate_token(cls, token: SecretStr | None) -> SecretStr | None:
        if token is not None and not re.fullmatch(r"[!-~]+", token.get_secret_value()):
            raise ValueError("use only ASCII letters, digits and punctuation, with no space.")
        return token

    @property
    def is_cluster(self) -> bool:
        """Whether Kinspace runs as a cluster, not embedded."""
        return self.database_url is not None or self.broker_url is not None

    @property
    def allowed_source_entries(self) -> list[str]:
        """The comma-separated entries of `allowed_sources`."""
        return [entry.strip() for entry in self.allowed_sources.split(",") if entry.strip()]

    def get_required(self, name: str) -> str:
        """Return the setting `name`, with a secret unwrapped. Raise SetupError if it is not set."""
        value = getattr(self, name)
        if value is None:
            raise SetupError(f"KINSPACE_{name.upper()} is not set. docs/settings.md describes it.")
        return value.get_secret_value() if isinstance(value, SecretStr) else value

    def redact(self, text: str) -> str:
        """Return `text` with every password, key and token of these settings and of AWS's variables masked."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    @cached_property
    def _secrets(self) -> list[str]:
        """The strings to redact, longest first, because one may contain another."""
        values = [value.get_secret_value() for _, value in self if isinstance(value, SecretStr)]
        values += [value for name in _AWS_SECRET_VARIABLES if (value := os.environ.get(name))]
        passwords = [match[1] for value in values if (match := re.search(r"://[^:/]*:(.+)@", value))]
        return sorted({*values, *passwords, *map(unquote, passwords)}, key=len, reverse=True)

    if TYPE_CHECKING:

        def __hash__(self) -> int: ...


def read_settings(**overrides: Any) -> Settings:
    """Return the settings from the environment, overridden by the `overrides` that are not None."""
    try:
        return Settings(**{name: value for name, value in overrides.items() if value is not None})
    except ValidationError as error:
        message = format_validation_error(
            error, lambda location: f"KINSPACE_{location[0].upper()}" if location else ""
        )
        # The traceback is suppressed, because the value may be a secret.
        raise InputError(message) from None


def count_usable_cores(settings: Settings) -> int:
    """Return KINSPACE_WORKERS, or else the number of cores that CPU affinity and a container's quota allow."""
    import loky

    return settings.workers or loky.cpu_count()
