"""Generation of the secrets that docker-compose.yml requires.

This module uses only the standard library, so that `make up` runs without installed packages.
"""

import re
import secrets
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
ENV_FILE = REPOSITORY_ROOT / ".env"
SECRET_NAMES = (
    "POSTGRES_PASSWORD",
    "REDIS_PASSWORD",
    "KINSPACE_S3_ACCESS_KEY",
    "KINSPACE_S3_SECRET_KEY",
    "KINSPACE_TOKEN",
    "KINSPACE_FLOWER_PASSWORD",
)


def write_secrets(path: Path) -> Path:
    """Append a random value for each secret that the file at `path` lacks, set its mode to 0600, and return `path`."""
    path.touch(0o600)
    path.chmod(0o600)
    text = path.read_text("utf-8")
    defined_names = re.findall(r"^[ \t]*(?:export +)?(\w+)[ \t]*=[ \t]*\S", text, re.MULTILINE)
    with path.open("a", encoding="utf-8") as file:
        if text and not text.endswith("\n"):
            file.write("\n")
        file.writelines(
            f"{name}={secrets.token_hex(16)}\n" for name in SECRET_NAMES if name not in defined_names
        )
    return path
