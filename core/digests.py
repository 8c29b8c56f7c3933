"""Content hashes."""

import hashlib
import json


def compute_digest(data: bytes) -> str:
    """Return the SHA-256 of `data` in hexadecimal."""
    return hashlib.sha256(data).hexdigest()


def compute_key(*parts: object) -> str:
    """Return a digest of the JSON values `parts` that does not depend on the order of their keys."""
    return compute_digest(json.dumps(parts, sort_keys=True).encode())
