"""The extractor kind for imported feature vectors."""

from typing import ClassVar, Literal

from ..core.errors import InputError
from ..core.settings import Settings
from ..core.validation import DEFAULT_VECTOR_SET
from .extractor import Extractor, Loaded


class Imported(Extractor):
    """Vectors that the user imported. They are looked up by the image's content hash and never computed."""

    name_parameters: ClassVar[tuple[str, ...]] = ("name",)
    kind: Literal["imported"] = "imported"
    name: str = DEFAULT_VECTOR_SET
    """The name that was passed to `kinspace import features --name`."""

    def load(self, settings: Settings) -> Loaded:
        """Raise InputError, because imported features cannot be computed."""
        raise InputError(
            f'the features "{self.name}" were imported, so they cannot be computed from an image.'
        )
