"""The built-in recipes, and authorization of the files that a recipe reads."""

from ..core import limits
from ..core.errors import ForbiddenError, LimitError
from ..core.schemas.models import RecipeInfo
from ..core.settings import Settings
from ..core.validation import is_contained_path
from ..models import recipe
from ..models.recipe_files import read_builtin_recipes


def list_recipes() -> list[RecipeInfo]:
    """Return the built-in recipes, sorted by name."""
    return [
        RecipeInfo(name=name, description=text.partition("\n")[0].removeprefix("# "), text=text)
        for name, text in sorted(read_builtin_recipes().items())
    ]


def authorize_recipe(settings: Settings, text: str, is_operator: bool) -> None:
    """Raise an error if the recipe `text` is too large, is invalid, or names a file that the caller may not read."""
    if len(text.encode(errors="replace")) > limits.MAX_RECIPE_BYTES:
        raise LimitError(f"the recipe is larger than {limits.MAX_RECIPE_BYTES // 2**10} KiB.")
    authorize_paths(
        settings,
        [path for feature in recipe.read_recipe(text).features for path in feature.list_file_paths()],
        is_operator,
    )


def authorize_paths(settings: Settings, paths: list[str], is_operator: bool) -> None:
    """Raise ForbiddenError if one of `paths` is outside KINSPACE_WEIGHTS, unless `is_operator` is set."""
    for path in [] if is_operator else paths:
        if settings.weights is None or not is_contained_path(path):
            raise ForbiddenError(
                f"the server may not read {path!a}. Its operator puts such files in the directory "
                "KINSPACE_WEIGHTS, and a recipe names them by their path below it."
            )
