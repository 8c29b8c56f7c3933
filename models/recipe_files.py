"""Resolution of a recipe's text. A recipe is passed as one string: a built-in recipe's name, or TOML."""

import os
from importlib.resources import files
from pathlib import Path

from ..core.errors import InputError

_FILE_HEADER_PREFIX = "#file "


def read_builtin_recipes() -> dict[str, str]:
    """Return each built-in recipe's TOML by name. Its first line is a comment that describes it."""
    paths = sorted(
        files(__name__.rpartition(".")[0]).joinpath("recipes").iterdir(), key=lambda path: path.name
    )
    return {
        path.name.removesuffix(".toml"): path.read_text("utf-8")
        for path in paths
        if path.name.endswith(".toml")
    }


def read_recipe_text(recipe: str | os.PathLike[str]) -> str:
    """Return a name or TOML unchanged. For a path, return the file's text after a header line that names the file."""
    if isinstance(recipe, str) and ("\n" in recipe or not recipe.lower().endswith(".toml")):
        return recipe
    path = Path(recipe).expanduser()
    try:
        return f"{_FILE_HEADER_PREFIX}{' '.join(str(path).splitlines())}\n{path.read_text('utf-8-sig')}"
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path}: cannot be read ({getattr(error, 'strerror', 'it is not UTF-8')})."
        ) from error


def resolve_recipe_text(text: str) -> tuple[str, str]:
    """Return the file name to use in error messages and the TOML, for a result of `read_recipe_text`."""
    if text.startswith(_FILE_HEADER_PREFIX):
        file, _, toml = text.removeprefix(_FILE_HEADER_PREFIX).partition("\n")
        return file, toml
    if "\n" in text:
        return "the recipe", text
    if text not in (builtin_recipes := read_builtin_recipes()):
        raise InputError(
            f'no recipe is named "{text}". The recipes are: {", ".join(builtin_recipes)}. A file must end in .toml.'
        )
    return f"{text}.toml", builtin_recipes[text]


def resolve_default_recipe(text: str, judgment_kind: str) -> str:
    """Return "answers" if `text` is "default" and `judgment_kind` is "answers", and otherwise `text`."""
    return "answers" if (text, judgment_kind) == ("default", "answers") else text
