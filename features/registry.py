"""The registry of extractor kinds: the built-in ones, and plugins whose entry points are named after their kinds."""

from contextlib import suppress
from importlib.metadata import entry_points
from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny, ValidationInfo

from ..core.errors import SetupError
from .colour import Colour
from .dense_colour import DenseColour
from .dense_sift import DenseSift
from .derivatives import Derivatives
from .dinov2 import Dinov2
from .extractor import Extractor
from .histograms import ColourHistogram, LocalColourHistogram
from .hog import Hog, HogBlocks
from .imported import Imported
from .lbp import Lbp
from .onnx_file import OnnxFile
from .outline import Outline
from .sift import Sift
from .siglip import Siglip
from .structure import Structure
from .surface import Surface
from .texture import Texture

ENTRY_POINT_GROUP = "kinspace.extractors"

_BUILT_IN_CLASSES: list[type[Extractor]] = [
    Dinov2,
    Siglip,
    OnnxFile,
    Colour,
    Texture,
    ColourHistogram,
    LocalColourHistogram,
    Hog,
    HogBlocks,
    Lbp,
    Sift,
    DenseSift,
    DenseColour,
    Derivatives,
    Outline,
    Surface,
    Structure,
    Imported,
]
_BUILT_IN_BY_KIND = {
    extractor_type.model_fields["kind"].default: extractor_type for extractor_type in _BUILT_IN_CLASSES
}


def list_plugin_kinds() -> list[str]:
    """Return the sorted kinds of the installed plugins, without importing them."""
    return sorted(entry_points(group=ENTRY_POINT_GROUP).names)


def load_plugin(kind: str) -> type[Extractor] | None:
    """Import and return the plugin class for `kind`, or None if no entry point has that name.

    Raise SetupError if the entry point is ambiguous, cannot be imported, or is not an extractor of that kind.
    """
    matches = entry_points(group=ENTRY_POINT_GROUP, name=kind)
    if not matches:
        return None
    targets = sorted({entry_point.value for entry_point in matches})
    if len(targets) > 1:
        raise SetupError(f'the extractor "{kind}" is defined by both {" and ".join(targets)}. Uninstall one.')
    try:
        plugin_class = matches[kind].load()
    except Exception as error:
        raise SetupError(f'the extractor "{kind}" ({targets[0]}) cannot be imported: {error!r}.') from error
    fields = (
        plugin_class.model_fields
        if isinstance(plugin_class, type) and issubclass(plugin_class, Extractor)
        else {}
    )
    if "kind" not in fields or fields["kind"].default != kind:
        raise SetupError(
            f"{targets[0]} must be a subclass of kinspace.features.extractor.Extractor with the field "
            f'`kind: Literal["{kind}"] = "{kind}"`, as its entry point is named.'
        )
    return plugin_class


def get_extractor_class(kind: str) -> type[Extractor]:
    """Return the built-in or plugin class for `kind`. Raise SetupError if it is not installed."""
    extractor_type = _BUILT_IN_BY_KIND.get(kind) or load_plugin(kind)
    if extractor_type is None:
        raise SetupError(
            f'the extractor "{kind}" is not installed. Install the package that lists it among the entry points '
            f"{ENTRY_POINT_GROUP}. The available extractors are: {', '.join(load_extractor_classes())}."
        )
    return extractor_type


def load_extractor_classes() -> dict[str, type[Extractor]]:
    """Return the built-in and plugin classes by kind. A plugin that fails to load is omitted."""
    kinds = dict(_BUILT_IN_BY_KIND)
    for kind in list_plugin_kinds():
        with suppress(SetupError):
            kinds[kind] = get_extractor_class(kind)
    return kinds


def _validate_extractor(value: Any, info: ValidationInfo) -> Extractor:
    """Validate `value` with the extractor class that its `kind` selects."""
    if isinstance(value, Extractor):
        return value
    if not isinstance(value, dict) or not isinstance(value.get("kind"), str):
        raise ValueError(f"expected a table whose kind is one of: {', '.join(load_extractor_classes())}")
    return get_extractor_class(value["kind"]).model_validate(value, context=info.context)


AnyExtractor = Annotated[SerializeAsAny[Extractor], BeforeValidator(_validate_extractor)]
