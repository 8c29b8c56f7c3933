"""Locating, hashing and reading network weights, from a local directory or from Hugging Face."""

import copy
import hashlib
import re
from contextlib import suppress
from pathlib import Path

from safetensors import safe_open

from ...core.arrays import Tensor
from ...core.digests import compute_key
from ...core.errors import SetupError
from ...core.files import open_atomic

WEIGHTS_FILE_NAME = "model.safetensors"

_DEFAULT_NETWORK = "dinov2-small"
_MIN_BYTES_TO_CACHE_DIGEST = 2**24


class Weights:
    """The tensors of a safetensors file, which are read on access."""

    def __init__(self, path: Path) -> None:
        self._file, self._prefix = safe_open(path, "numpy"), ""

    def __getitem__(self, name: str) -> Tensor:
        return self._file.get_tensor(self._prefix + name)

    def get_weight_and_bias(self, name: str) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of the module `name`."""
        return self[f"{name}.weight"], self[f"{name}.bias"]

    def select_module(self, module: str) -> Weights:
        """Return a view in which tensor names are relative to `module`."""
        view = copy.copy(self)
        view._prefix += f"{module}."
        return view


def find_weights(name: str, directory: Path | None) -> Path:
    """Return the path of the weights of the repository `name`, such as facebook/dinov2-small.

    If `directory` is not None, only it is searched. Otherwise the weights come from the Hugging Face cache or are
    downloaded. Raise SetupError if they are not found.
    """
    short_name = name.rpartition("/")[2]
    if directory is not None:
        # A file directly in `directory` does not identify its network, so one size could be mistaken for another.
        root_paths = (
            [directory / WEIGHTS_FILE_NAME] if short_name in (_DEFAULT_NETWORK, directory.name) else []
        )
        for path in (
            directory / name / WEIGHTS_FILE_NAME,
            directory / short_name / WEIGHTS_FILE_NAME,
            *root_paths,
        ):
            if path.is_file():
                return path
        raise _build_missing_weights_error(
            name, f"KINSPACE_WEIGHTS is {directory}, which has no {short_name}/{WEIGHTS_FILE_NAME}"
        )

    from huggingface_hub import hf_hub_download

    with suppress(OSError):
        return Path(hf_hub_download(name, WEIGHTS_FILE_NAME, local_files_only=True))
    try:
        return Path(hf_hub_download(name, WEIGHTS_FILE_NAME))
    except Exception as error:
        raise _build_missing_weights_error(
            name, f"the download from Hugging Face failed ({type(error).__name__})"
        ) from error


def compute_weights_digest(path: Path, cache_directory: Path) -> str:
    """Return the SHA-256 of the file at `path`. A large file's digest is cached until its metadata changes."""
    file_stat = path.stat()
    if file_stat.st_size < _MIN_BYTES_TO_CACHE_DIGEST:
        return _hash_file(path)
    cache_key = compute_key(
        str(path.resolve()), file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns
    )
    digest_path = cache_directory / f"{cache_key[:24]}.sha256"
    with suppress(OSError, UnicodeError):
        if re.fullmatch("[0-9a-f]{64}", cached_digest := digest_path.read_text("ascii")):
            return cached_digest
    digest = _hash_file(path)
    with suppress(OSError), open_atomic(digest_path) as file:
        file.write(digest.encode())
    return digest


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _build_missing_weights_error(name: str, cause: str) -> SetupError:
    return SetupError(
        f"the weights of {name} are missing: {cause}. On a machine with internet access, save "
        f"https://huggingface.co/{name}/resolve/main/{WEIGHTS_FILE_NAME} "
        f"as DIRECTORY/{name.rpartition('/')[2]}/{WEIGHTS_FILE_NAME}. "
        "Then set KINSPACE_WEIGHTS=DIRECTORY."
    )
