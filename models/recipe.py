"""Recipes and their TOML parser. A recipe lists the features to extract, the learners to fit and their combination."""

import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import product
from math import prod
from pathlib import PurePath
from typing import Any, Literal, get_args, get_origin

from pydantic import Field, ValidationError

from ..core import limits
from ..core.errors import InputError, LimitError, build_line_error, format_validation_error
from ..core.serialization import ArrayModel
from ..features.registry import AnyExtractor, load_extractor_classes
from ..learning.assembly import WEIGHTING
from ..learning.classification import TagGrid
from ..learning.embedding import EmbeddingGrid
from ..learning.encoders import (
    AnyEncoder,
    BlockSource,
    build_block_sources,
    match_block_names,
    select_first_variants,
)
from ..learning.ensemble import COMBINATIONS
from ..learning.folds import Validation
from ..learning.kernels import HISTOGRAM_KERNELS, Kernel
from ..learning.learners import MIX_METHOD, AnyLearner, BlockRidge
from ..learning.model_selection import GridAxis, GridSearch
from ..learning.preprocessing import PreprocessingParams
from ..learning.regressors import AnyRegressor
from .recipe_files import resolve_recipe_text

_MAX_LIST_LENGTH = 100
_RESERVED_METHOD_NAMES = ("mean", "rvm", "rnm", "cosine", MIX_METHOD, WEIGHTING, *COMBINATIONS)


class Recipe(ArrayModel):
    """A parsed recipe, with its lists expanded into grids."""

    name: str = Field(pattern=r"^[\w .-]+$", max_length=64)
    features: list[AnyExtractor] = Field(min_length=1, max_length=_MAX_LIST_LENGTH)
    """Every variant of every extractor."""
    encoders: list[AnyEncoder] = Field(default=[], max_length=_MAX_LIST_LENGTH)
    learners: list[AnyLearner] = Field(default=[BlockRidge()], min_length=1, max_length=_MAX_LIST_LENGTH)
    weighting: list[AnyRegressor] = []
    combination: str = "stacking"
    """What the model uses: `selection`, `stacking`, `weighting`, or one learner's name."""
    validation: Validation = Validation()
    embedding: EmbeddingGrid = EmbeddingGrid()
    tags: TagGrid = TagGrid()
    folds: int | None = Field(default=None, ge=2, le=100)
    """The number of outer folds. The default is 10 up to 500 anchors and 5 above, and 10 for answers and ratings."""
    seed: int = Field(default=0, ge=0)

    def list_inputs(
        self, learner: BlockRidge | GridSearch | TagGrid, is_local: Mapping[str, bool]
    ) -> list[dict[str, BlockSource]]:
        """Return each set of input blocks that `learner` tries. `is_local` says which blocks hold local descriptors."""
        sources = build_block_sources(is_local, self.encoders)
        block_names = list(
            dict.fromkeys(
                name for pattern in learner.blocks for name in match_block_names(pattern, list(sources))
            )
        )
        if isinstance(learner, BlockRidge):
            return [{name: sources[name] for name in block_names}]
        if len(first_variants := select_first_variants(block_names)) == 1:
            return [{name: sources[name]} for name in block_names]
        return [{name: sources[name] for name in first_variants}]

    def check_blocks(self, is_local: Mapping[str, bool]) -> None:
        """Raise `InputError` if a learner reads a block that the features lack, or if two methods share a name."""
        self.list_inputs(self.tags, is_local)
        names: list[str] = []
        for learner in self.learners:
            blocks = self.list_inputs(learner, is_local)[0]
            names += blocks if isinstance(learner, BlockRidge) else [learner.name]
        if duplicates := [name for name in names if names.count(name) > 1 or name in _RESERVED_METHOD_NAMES]:
            raise InputError(f'the recipe has two methods named "{duplicates[0]}". Give one another name.')


@dataclass(frozen=True)
class RecipeTable:
    """One table of a recipe's TOML, with the source lines for error messages."""

    file: str
    lines: list[str]
    values: dict[str, Any]
    start: int = 0
    """The zero-based line index of the table's header."""

    def build_error(self, key: str, cause: str) -> InputError:
        """Return an error at the line of `key`. tomllib reports no positions, so it searches from the header on."""
        key_pattern = re.compile(rf"""(^|[\s,{{\[."']){re.escape(key)}["']?\s*[=\]]""")
        matching_lines = (
            index
            for index in range(self.start, len(self.lines))
            if key_pattern.search(self.lines[index].partition("#")[0])
        )
        return build_line_error(self.file, next(matching_lines, self.start) + 1, cause)

    def get_subtables(self, key: str, is_array: bool) -> list[RecipeTable]:
        """Return the tables under `key`: `[[key]]` tables if `is_array`, and otherwise at most one `[key]` table."""
        value = self.values.get(key)
        tables = [] if value is None else value if is_array else [value]
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise self.build_error(
                key, f"write {key} as {f'[[{key}]] tables' if is_array else f'a [{key}] table'}."
            )
        headers = [index for index, line in enumerate(self.lines) if re.match(rf"\s*\[+\s*{key}\s*\]", line)]
        starts = headers if len(headers) == len(tables) else [0] * len(tables)
        return [
            RecipeTable(self.file, self.lines, table, start)
            for table, start in zip(tables, starts, strict=True)
        ]

    def resolve_kind[T](self, kinds: Mapping[str, T], default: str | None = None) -> T:
        """Return the entry of `kinds` that the table's `kind` names, or that `default` names if it has none."""
        kind = self.values.get("kind", default)
        if not isinstance(kind, str) or kind not in kinds:
            problem = "the table has no kind" if kind is None else f"there is no kind {kind!r} here"
            raise self.build_error("kind", f"{problem}. The kinds are: {', '.join(kinds)}.")
        return kinds[kind]

    def check_keys(self, keys: Collection[str]) -> None:
        """Raise `InputError` for a key that is not in `keys`, and suggest the closest match."""
        for key in self.values:
            if key not in keys:
                closest = get_close_matches(
                    key.casefold(), {allowed.casefold(): allowed for allowed in keys}, 1
                )
                hint = "".join(
                    f' Did you mean "{allowed}"?' for allowed in keys if allowed.casefold() in closest
                )
                raise self.build_error(
                    key, f'there is no key "{key}" here.{hint} The keys are: {", ".join(keys)}.'
                )

    def parse_model[B: ArrayModel](self, model: type[B], **values: Any) -> B:
        """Build `model` from the table's matching keys, overridden by `values`. A list field accepts a single value."""
        values = {key: value for key, value in self.values.items() if key in model.model_fields} | values
        for key, value in values.items():
            if _is_list_field(model, key) and not isinstance(value, list | tuple):
                values[key] = [value]
        try:
            return model.model_validate(values)
        except ValidationError as error:
            first_error = error.errors()[0]
            key = str(next(iter(first_error["loc"]), "kind"))
            cause = format_validation_error(error, lambda location: "").rstrip(".")
            value_text = (
                f" = {first_error['input']!r}"
                if first_error["loc"] and first_error["type"] != "missing"
                else ""
            )
            raise self.build_error(key, f"{key}{value_text}: {cause[:1].lower()}{cause[1:]}.") from None

    def get_axes(self, model: type[ArrayModel]) -> dict[str, list[Any]]:
        """Return the grid's axes: the lists given for scalar fields of `model`, in the order of its fields."""
        axes = {
            key: self.values[key]
            for key in model.model_fields
            if isinstance(self.values.get(key), list) and not _is_list_field(model, key)
        }
        for key, values in axes.items():
            if not values or prod(map(len, axes.values())) > limits.MAX_GRID_POINTS:
                raise self.build_error(
                    key, f"a grid needs at least 1 setting, and takes at most {limits.MAX_GRID_POINTS:,}."
                )
        return axes

    def parse_grid[B: ArrayModel](
        self, model: type[B], axes: Mapping[str, list[Any]] | None = None
    ) -> list[B]:
        """Return one instance of `model` for each point in the product of `axes`, by default the table's own axes."""
        axes = self.get_axes(model) if axes is None else axes
        return [
            self.parse_model(model, **dict(zip(axes, values, strict=True)))
            for values in product(*axes.values())
        ]


def _is_list_field(model: type[ArrayModel], key: str) -> bool:
    return get_origin(model.model_fields[key].annotation) in (tuple, list)


class _SearchOptions(ArrayModel):
    """The keys of a grid search's table that belong to neither its regressor nor its preprocessing."""

    name: str = Field(pattern=r"^[\w.-]+$", max_length=64)
    blocks: tuple[str, ...] = Field(default=("*",), min_length=1)
    combine: bool = True
    search: Literal["full", "coarse-to-fine"] = "full"


def read_recipe(text: str) -> Recipe:
    """Parse a built-in recipe's name or TOML. Raise `InputError` with the file and line if it is invalid."""
    file, toml = resolve_recipe_text(text)
    try:
        root = RecipeTable(file, toml.split("\n"), tomllib.loads(toml))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{file}: it is not valid TOML: {error}.") from error
    root.check_keys(Recipe.model_fields)
    _check_size(root)
    fields: dict[str, Any] = {"name": root.values.get("name", PurePath(file).stem[:64])}
    for key, kinds in (
        ("features", load_extractor_classes()),
        ("encoders", _get_classes_by_kind(AnyEncoder)),
    ):
        fields[key] = list(
            dict.fromkeys(
                variant
                for table in root.get_subtables(key, True)
                for variant in _parse_kind_grid(table, kinds)
            )
        )
    for table in root.get_subtables("weighting", False):
        fields["weighting"] = _parse_kind_grid(table, _get_classes_by_kind(AnyRegressor), "svr")
    for key, model in (("validation", Validation), ("embedding", EmbeddingGrid)):
        for table in root.get_subtables(key, False):
            table.check_keys(model.model_fields)
            fields[key] = table.parse_model(model)
    for table in root.get_subtables("tags", False):
        fields["tags"] = _parse_tag_grid(table)
    if not fields["features"]:
        raise root.build_error(
            "features",
            f"the recipe has no [[features]]. The kinds are: {', '.join(load_extractor_classes())}.",
        )
    recipe = root.parse_model(
        Recipe,
        **fields,
        learners=list(map(_parse_learner, root.get_subtables("learners", True))) or [BlockRidge()],
    )

    searches = [learner for learner in recipe.learners if isinstance(learner, GridSearch)]
    if len(recipe.learners) - len(searches) > 1:
        raise root.build_error(
            "learners", "a recipe takes one block-ridge, which reads all the blocks that it names."
        )
    if sum(not search.combine for search in searches) == len(recipe.learners):
        raise root.build_error("combine", "at least one learner must have combine = true.")
    combinations = [
        *COMBINATIONS,
        *([WEIGHTING] if recipe.weighting else []),
        *(search.name for search in searches),
    ]
    if recipe.combination not in combinations:
        cause = f"combination = {recipe.combination!r}: use one of {', '.join(combinations)}."
        raise root.build_error(
            "combination", cause + ("" if recipe.weighting else " For weighting, add a [weighting] table.")
        )
    return recipe


def _check_size(root: RecipeTable) -> None:
    """Raise `LimitError` for too many grid points, before any is built: a short recipe can specify millions."""
    total = 0
    for key in ("features", "encoders", "learners"):
        for table in root.get_subtables(key, True):
            lists = [
                value for name, value in table.values.items() if isinstance(value, list) and name != "blocks"
            ]
            total += prod(map(len, lists))
            if total > limits.MAX_RECIPE_SETTINGS:
                cause = f"the grids have {total:,} settings up to here, past the limit of {limits.MAX_RECIPE_SETTINGS:,}."
                raise LimitError(str(table.build_error(key, f"{cause} Shorten the lists.")))


def _get_classes_by_kind(union: Any) -> dict[str, Any]:
    """Return the members of the annotated discriminated `union`, by their `kind`."""
    return {member.model_fields["kind"].default: member for member in get_args(get_args(union)[0])}


def _parse_kind_grid(table: RecipeTable, kinds: Mapping[str, Any], default: str | None = None) -> list[Any]:
    """Return the grid of instances of the class in `kinds` that `table` names."""
    model = table.resolve_kind(kinds, default)
    table.check_keys(model.model_fields)
    return table.parse_grid(model)


def _add_default_scaling(table: RecipeTable) -> RecipeTable:
    """Return `table` with `scaling` defaulting to "histogram" if it has a histogram kernel or a feature map."""
    value_lists = {
        key: values if isinstance(values, list) else [values] for key, values in table.values.items()
    }
    if set(value_lists.get("kernel", ())) & set(HISTOGRAM_KERNELS) or set(
        map(str, value_lists.get("map", ()))
    ) - {"none"}:
        return replace(table, values={"scaling": "histogram"} | table.values)
    return table


def _parse_tag_grid(table: RecipeTable) -> TagGrid:
    table.check_keys(["blocks", "C", *Kernel.model_fields, *PreprocessingParams.model_fields])
    return table.parse_model(
        TagGrid,
        kernels=table.parse_grid(Kernel),
        preparation=_add_default_scaling(table).parse_model(PreprocessingParams),
    )


def _parse_learner(table: RecipeTable) -> BlockRidge | GridSearch:
    model: Any = table.resolve_kind({"block-ridge": BlockRidge} | _get_classes_by_kind(AnyRegressor))
    if table.values["kind"] == "block-ridge":
        table.check_keys(BlockRidge.model_fields)
        return table.parse_model(BlockRidge)
    table.check_keys([*model.model_fields, *_SearchOptions.model_fields, *PreprocessingParams.model_fields])
    options = table.parse_model(_SearchOptions, name=table.values.get("name", table.values["kind"]))
    if options.name in _RESERVED_METHOD_NAMES:
        raise table.build_error(
            "name", f"these names are reserved for the report: {', '.join(_RESERVED_METHOD_NAMES)}."
        )
    table.parse_grid(model)
    table = _add_default_scaling(table)
    is_numeric = {
        key: not any(isinstance(value, str) for value in values)
        for key, values in table.get_axes(model).items()
    }
    axes = {
        key: sorted(values) if is_numeric[key] else values for key, values in table.get_axes(model).items()
    }
    return GridSearch(
        **dict(options),
        preparations=table.parse_grid(PreprocessingParams),
        axes=[GridAxis(length=len(values), ordered=is_numeric[key]) for key, values in axes.items()],
        regressors=table.parse_grid(model, axes),
    )
