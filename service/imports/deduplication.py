"""Deduplication of imports: whether a file repeats, extends or corrects the earlier ones.

Callers that write must hold the collection's lock.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Literal

import numpy as np
from sqlalchemy.orm import Session

from ...core.errors import InputError
from ...core.serialization import deserialize_model, serialize_model
from ...db.judgments import (
    insert_import,
    list_current_imports,
    list_unreplaced_imports,
    read_imported_positions,
    read_serialized_rows,
    write_serialized_rows,
)
from ...db.pictures import find_pictures, judges_same_pictures, read_judged_pictures
from ...db.tables import Collection, Import
from ...formats.judgments.deduplication import EarlierImport, FileContent, FileDiff, ImportDiff, diff_import
from ...formats.judgments.ratings import Ratings
from ...formats.judgments.types import Answers
from ...models.snapshot import StoredJudgments

type _CurrentImports = list[tuple[Import, EarlierImport]]

type ImportMode = Literal["refuse", "append", "supersede", "run"]
"""What to do with an ambiguous file. `run` supersedes where one import is clearly meant, and else appends."""


@dataclass(frozen=True)
class ImportPlan:
    """How to import a file: the imports that it supersedes, and whether it bypasses deduplication."""

    superseded: list[Import] = field(default_factory=list)
    independent: bool = False
    warnings: list[str] = field(default_factory=list)


def read_stored_judgments(session: Session, import_row: Import) -> StoredJudgments:
    """Return the answers or ratings that `import_row` stores."""
    return deserialize_model(StoredJudgments, read_serialized_rows(session, import_row))


def add_new_judgments(
    session: Session,
    collection: Collection,
    import_row: Import,
    rows: Answers | Ratings,
    standalone: bool = False,
) -> tuple[Import, float]:
    """Store `rows` as `import_row`, unless an existing import has exactly these rows.

    Return the import that holds `rows`, and the number of judgments by which the collection grew. With `standalone`,
    the returned import describes the current pictures even if an import of earlier pictures has equal rows.
    """
    current: _CurrentImports = []
    for existing in list_current_imports(session, collection.id):
        stored = read_stored_judgments(session, existing)
        current.append((existing, EarlierImport(stored.rows, stored.contributed_counts)))
    diff, duplicate = _diff_against_current(
        session, current, import_row, rows, find_pictures(session, collection.id, rows.names)
    )
    if not (duplicate or diff.added_count or standalone):
        duplicate = _diff_against_current(session, current, import_row, rows, {})[1]
    if duplicate:
        return duplicate, 0
    import_row.rows = serialize_model(StoredJudgments.from_rows(rows, diff.contributed_counts))
    insert_import(session, collection, import_row, dict.fromkeys(rows.names))
    for index in diff.superseded:
        current[index][0].replaced_by = import_row.id
    return import_row, diff.added_count


def replay_imports(session: Session, imports: Sequence[Import]) -> None:
    """Recompute the deduplication of `imports`, oldest first, as if only they had been imported."""
    current: _CurrentImports = []
    for import_row in imports:
        stored, digests = (
            read_stored_judgments(session, import_row),
            read_judged_pictures(session, import_row),
        )
        diff, duplicate = _diff_against_current(session, current, import_row, stored.rows, digests)
        import_row.replaced_by = duplicate and duplicate.id
        if duplicate:
            continue
        for index in reversed(diff.superseded):
            current.pop(index)[0].replaced_by = import_row.id
        current.append((import_row, EarlierImport(stored.rows, diff.contributed_counts)))
        if not np.array_equal(diff.contributed_counts, stored.contributed_counts):
            write_serialized_rows(
                session,
                import_row,
                serialize_model(StoredJudgments.from_rows(stored.rows, diff.contributed_counts)),
            )


def _diff_against_current(
    session: Session,
    current: _CurrentImports,
    import_row: Import,
    rows: Answers | Ratings,
    digests: Mapping[str, str | None],
) -> tuple[ImportDiff, Import | None]:
    """Return the diff of `rows` against `current`, and the import that has exactly these rows, if any.

    `digests` maps the image names in `rows` to the pictures that were judged.
    """
    if import_row.independent:
        return ImportDiff(rows.counts, [], float(rows.counts.sum())), None
    earlier = [previous for _, previous in current]
    while True:
        diff = diff_import(rows, earlier)
        changed_indices = [
            index
            for index in diff.superseded
            if not judges_same_pictures(session, current[index][0], digests)
        ]
        if not changed_indices:
            break
        for index in changed_indices:
            earlier[index] = replace(earlier[index], has_same_pictures=False)
    contained = (current[index] for index in diff.superseded)
    return diff, next(
        (
            existing
            for existing, previous in contained
            if serialize_model(previous.judgments) == serialize_model(rows)
        ),
        None,
    )


def plan_import(
    session: Session, current: Mapping[Import, FileContent], content: FileContent, mode: ImportMode
) -> ImportPlan:
    """Return which `current` imports `content` sets aside. Raise InputError if `mode` leaves that ambiguous."""
    diffs = {import_row: FileDiff(old_content, content) for import_row, old_content in current.items()}
    contained = [import_row for import_row, diff in diffs.items() if diff.is_contained]
    if mode == "append":
        repeated = [] if content.is_coordinates else contained
        warnings = [
            f"{content.file} has every row of {_format_imports([import_row])}. They now count twice."
            for import_row in repeated
        ]
        return ImportPlan(independent=True, warnings=warnings)
    ambiguous = [
        import_row
        for import_row, diff in diffs.items()
        if diff.is_ambiguous
        and not any(_is_known_sibling(diffs, import_row, version) for version in contained)
    ]
    if mode == "refuse":
        if ambiguous:
            raise InputError(_explain_ambiguity(diffs, ambiguous))
        return ImportPlan()
    candidates = ambiguous
    if mode == "supersede" and not ambiguous:
        candidates = _find_related_imports(session, diffs, contained)
    superseded = _choose_superseded(diffs, candidates)
    if candidates and not superseded and mode == "supersede":
        raise InputError(
            f"{content.file}: --supersede could mean any of {_format_imports(candidates)}. "
            "Undo the one that it corrects with `kinspace imports undo`, then import it with --append. "
            "Nothing was imported."
        )
    warnings = [_describe_superseding(import_row, diffs[import_row]) for import_row in superseded]
    if mode == "supersede" and diffs and not (candidates or contained):
        warnings.append(f"{content.file} corrects no earlier import, so it counts beside them all.")
    independent = len(superseded) < len(ambiguous) or any(import_row.independent for import_row in superseded)
    return ImportPlan(superseded, independent, warnings)


def mark_superseded_imports(session: Session, collection_id: int, superseded: list[Import]) -> list[Import]:
    """Mark `superseded` and their earlier versions as replaced, and return them all."""
    import_rows = list(superseded)
    for import_row in reversed(list_unreplaced_imports(session, collection_id)):
        if any(import_row.replaced_by == version.id for version in import_rows):
            import_rows.append(import_row)
    for import_row in import_rows:
        import_row.replaced = True
    if import_rows and import_rows[0].kind != "coords":
        replay_imports(session, list_unreplaced_imports(session, collection_id))
    return import_rows


def read_import_content(session: Session, import_row: Import) -> FileContent:
    """Return the content of `import_row` in the form that `FileDiff` compares."""
    if import_row.kind == "coords":
        return FileContent.from_positions(import_row.file, read_imported_positions(session, [import_row]))
    return FileContent.from_rows(import_row.file, read_stored_judgments(session, import_row).rows)


def _is_known_sibling(diffs: dict[Import, FileDiff], import_row: Import, version: Import) -> bool:
    """Return True if the user already keeps `import_row` beside `version`, an earlier version of the file."""
    older, newer = sorted((import_row, version), key=lambda row: row.id)
    pair = FileDiff(diffs[older].old, diffs[newer].old)
    content = diffs[version].new
    if not content.is_coordinates and FileDiff(content, diffs[version].old).is_contained:
        return True
    return pair.is_ambiguous and (pair.is_near_copy or not diffs[import_row].is_near_copy)


def _find_related_imports(
    session: Session, diffs: dict[Import, FileDiff], contained: list[Import]
) -> list[Import]:
    """Return what `--supersede` may mean for a file that is not ambiguous."""
    if contained:
        return [import_row for import_row in contained if _has_replaced_pictures(session, import_row)]
    same_questions = [import_row for import_row, diff in diffs.items() if diff.has_same_questions]
    same_name = [import_row for import_row, diff in diffs.items() if diff.has_same_name]
    return same_questions or (same_name if len(same_name) == 1 else [])


def _has_replaced_pictures(session: Session, import_row: Import) -> bool:
    """Return True if an image name in `import_row` now refers to a different picture than the judged one."""
    digests = find_pictures(
        session, import_row.collection_id, list(read_judged_pictures(session, import_row))
    )
    return not judges_same_pictures(session, import_row, digests)


def _choose_superseded(diffs: dict[Import, FileDiff], candidates: list[Import]) -> list[Import]:
    """Return the `candidates` that the file corrects, or none if several batches answer the same questions."""
    for import_rows in (
        candidates,
        [import_row for import_row in candidates if diffs[import_row].is_near_copy],
    ):
        pairs = (
            FileDiff(diffs[first].old, diffs[second].old) for first, second in combinations(import_rows, 2)
        )
        if not any(pair.has_same_questions and not pair.old.is_coordinates for pair in pairs):
            return import_rows
    return []


def _explain_ambiguity(diffs: dict[Import, FileDiff], ambiguous: list[Import]) -> str:
    closest = max(ambiguous, key=lambda import_row: (diffs[import_row].is_near_copy, import_row.id))
    diff, others = diffs[closest], [import_row for import_row in ambiguous if import_row is not closest]
    change = "drops" if diff.new.is_coordinates else "changes or drops"
    return (
        f"{diff.new.file}: it looks like another version of {_format_imports([closest])}, but {change} "
        f"{diff.lost_count:,.0f} of that import's {diff.old_count:,.0f} rows"
        + (f", and also differs from {_format_imports(others)}" if others else "")
        + ". Give --append if these are independent judgments and all should count, or --supersede if the file "
        "corrects that import. Nothing was imported."
    )


def _describe_superseding(import_row: Import, diff: FileDiff) -> str:
    absent_count = diff.old.counts.sum() - diff.old_count
    absent = (
        f", with its {absent_count:,.0f} rows from respondents who are not in this file"
        if absent_count
        else ""
    )
    return f"{diff.new.file} supersedes {_format_imports([import_row])}, which no longer counts{absent}."


def _format_imports(import_rows: list[Import]) -> str:
    return ", ".join(f"import {import_row.id} ({import_row.file})" for import_row in import_rows)
