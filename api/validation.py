"""Rejection of query parameters, form fields and JSON fields that a route does not declare."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from fastapi import Request
from fastapi.dependencies.models import Dependant
from fastapi.params import Form
from fastapi.routing import APIRoute
from pydantic import BaseModel

from ..core.errors import InputError

type FieldTree = dict[str, FieldTree | None]
"""Field names, each with its nested fields, or None if its value contains no model."""

_FORM_TYPES = ("multipart/form-data", "application/x-www-form-urlencoded")
_MAX_NAME_LENGTH = 100


@dataclass(frozen=True)
class _RouteSchema:
    query_names: frozenset[str]
    form_fields: FieldTree
    has_json_body: bool
    json_fields: FieldTree | None


_schemas: dict[object, _RouteSchema] = {}


async def reject_unknown_names(request: Request) -> None:
    """Raise `InputError` if the request has a parameter or field that its route does not declare.

    Every route depends on this. It reuses the body that FastAPI has parsed.
    """
    route: APIRoute = request.scope["route"]
    # Recruiting platforms and link trackers append their own parameters to the URLs of web pages.
    if not route.include_in_schema:
        return
    if (schema := _schemas.get(route.endpoint)) is None:
        schema = _schemas[route.endpoint] = _build_schema(route)
    # Before its router is included, a route takes the prefix's path parameters for query parameters.
    query_names = schema.query_names.difference(request.path_params)
    for name in request.query_params:
        if name not in query_names:
            if name in schema.form_fields or name in (schema.json_fields or ()):
                raise InputError(f'"{name}" is not a query parameter of this route. Send it in the body.')
            raise _build_error("query parameter", name, query_names)

    content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if content_type in _FORM_TYPES and not schema.has_json_body:
        await _check_form(request, schema.form_fields)
    elif content_type.endswith("json") and await request.body():
        try:
            body = await request.json()
        except ValueError, RecursionError:
            raise InputError("the body is not valid JSON.") from None
        if body and schema.form_fields:
            raise InputError("this route takes form fields, not a JSON body.")
        _check_json(body, schema.json_fields if schema.has_json_body else {})


async def _check_form(request: Request, fields: FieldTree) -> None:
    form = await request.form()
    try:
        for name, value in form.multi_items():
            # The client sends an empty `options` with every table, also to routes that have no options.
            if name not in fields and (name, value) != ("options", "{}"):
                raise _build_error("form field", name, fields)
            if fields.get(name) is not None and isinstance(value, str):
                # FastAPI reports invalid JSON.
                with suppress(json.JSONDecodeError, RecursionError):
                    _check_json(json.loads(value), fields[name], f"{name}.")
    finally:
        # FastAPI closes only the forms of routes that declare one.
        if not fields:
            await form.close()


def _check_json(value: Any, fields: FieldTree | None, prefix: str = "") -> None:
    if fields is None:
        return
    for index, item in enumerate(value) if isinstance(value, list) else [(None, value)]:
        path = prefix if index is None else f"{prefix}{index}."
        for name in item if isinstance(item, dict) else ():
            if name not in fields:
                raise _build_error("JSON field", name, fields, path)
            _check_json(item[name], fields[name], f"{path}{name}.")


def _build_error(kind: str, name: str, valid_names: Collection[str], prefix: str = "") -> InputError:
    name = name[:_MAX_NAME_LENGTH]
    message = f'unknown {kind} "{prefix}{name}".'
    if not valid_names:
        return InputError(f"{message} This route takes none.")
    (closest,) = get_close_matches(name.casefold(), valid_names, n=1, cutoff=0)
    return InputError(
        f'{message} The closest valid name is "{closest}". Valid names: {", ".join(sorted(valid_names))}.'
    )


def _build_schema(route: APIRoute) -> _RouteSchema:
    dependants = list(_iter_dependants(route.dependant))
    body = route.body_field
    json_body = None if body is None or isinstance(body.field_info, Form) else body
    return _RouteSchema(
        query_names=frozenset(field.alias for dependant in dependants for field in dependant.query_params),
        form_fields={
            field.alias: _build_field_tree(field.field_info.annotation)
            for dependant in dependants
            for field in dependant.body_params
            if json_body is None
        },
        has_json_body=json_body is not None,
        json_fields=None if json_body is None else _build_field_tree(json_body.field_info.annotation),
    )


def _iter_dependants(dependant: Dependant) -> Iterator[Dependant]:
    yield dependant
    for dependency in dependant.dependencies:
        yield from _iter_dependants(dependency)


def _build_field_tree(annotation: Any) -> FieldTree | None:
    """Return the fields of the model in `annotation`, which may be optional or a list's item type."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {
            field.alias or name: _build_field_tree(field.annotation)
            for name, field in annotation.model_fields.items()
        }
    if get_origin(annotation) is dict:
        return None
    trees = [tree for argument in get_args(annotation) if (tree := _build_field_tree(argument)) is not None]
    return {name: subtree for tree in trees for name, subtree in tree.items()} if trees else None
