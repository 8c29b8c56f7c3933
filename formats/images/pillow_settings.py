"""Isolation from Pillow's process-wide settings, which Kinspace changes only in its dedicated processes.

In a user's process, an image whose result the user's settings would change is decoded in a subprocess.
"""

import logging
import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from PIL import Image, ImageFile

from ...core import limits
from ...core.errors import ImageError
from ...core.process import is_process_dedicated, mark_process_dedicated
from .integrity import silence_libtiff

# The decoder checks the other formats for truncation itself.
_FORMATS_CHECKED_BY_PILLOW = ("BMP", "GIF", "TIFF")


class SettingsConflictError(Exception):
    """The process's Pillow settings would change the result for this image."""


SETTINGS_ERRORS = (SettingsConflictError, Image.DecompressionBombError, Warning)
"""`Warning` is raised where the user's warning filters turn warnings into errors."""


def check_pillow_settings(image: Image.Image) -> None:
    """Raise SettingsConflictError unless `image` loads here as it would in a dedicated process."""
    if is_process_dedicated():
        return
    # The AVIF plugin applies half of MAX_IMAGE_PIXELS.
    if Image.MAX_IMAGE_PIXELS is not None and image.width * image.height > Image.MAX_IMAGE_PIXELS // 2:
        raise SettingsConflictError
    if ImageFile.LOAD_TRUNCATED_IMAGES and image.format in _FORMATS_CHECKED_BY_PILLOW:
        raise SettingsConflictError


def use_own_pillow_settings[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a module-level function that reads an image, so that it runs with Kinspace's Pillow settings.

    Its arguments and result must be picklable.
    """

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_process_dedicated():
            _configure_pillow()
            return function(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        except SETTINGS_ERRORS:
            return _call_in_subprocess(wrapper, args, kwargs)

    return wrapper


@cache
def _configure_pillow() -> None:
    # Pillow's default limit would refuse a 200-megapixel phone photo.
    Image.MAX_IMAGE_PIXELS = limits.MAX_IMAGE_PIXELS
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    # glibc keeps freed blocks of up to 32 MiB per thread, so each thread would retain a whole photo.
    Image.core.set_block_size(64 * 2**20)
    logging.getLogger("PIL").addHandler(logging.NullHandler())
    # A permanent filter, because `catch_warnings` is not thread-safe.
    warnings.filterwarnings("ignore", module=r"PIL\.|pillow_heif")
    silence_libtiff()


def _call_in_subprocess(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    process = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps((function, args, kwargs)),
        capture_output=True,
    )
    if process.returncode:
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ImageError(f"the decoder subprocess exited with code {process.returncode}. {last_line}".strip())
    result = pickle.loads(process.stdout)
    if isinstance(result, Exception):
        raise result
    return result


def _serve_call() -> None:
    """Run the pickled call from stdin, and write its pickled result or exception to stdout."""
    mark_process_dedicated()
    function, args, kwargs = pickle.load(sys.stdin.buffer)
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)


if __name__ == "__main__":
    _serve_call()
