"""What the fixtures of a release record, read only through public interfaces and plain SQL."""

import os
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
from minio import Minio
from sqlalchemy import create_engine, text

from kinspace import Client

EXECUTABLE = str(Path(sys.executable).with_name("kinspace"))
COLLECTIONS = ("coords", "answers", "ratings", "thesis", "classic", "imported", "in-place", "unfinished")
SOURCE_BUCKET = "release-photos"
KEYED_RECIPES = ("default", "fast", "answers", "thesis", "thesis-flags", "classic")


def connect_s3():
    return Minio(
        os.environ["KINSPACE_S3_ENDPOINT"].removeprefix("http://"),
        access_key=os.environ["KINSPACE_S3_ACCESS_KEY"],
        secret_key=os.environ["KINSPACE_S3_SECRET_KEY"],
        secure=False,
    )


def run_query(statement):
    """Return the rows of an SQL `statement` in the database that the environment names."""
    url = os.environ.get("KINSPACE_DATABASE_URL") or f"sqlite:///{os.environ['KINSPACE_HOME']}/kinspace.db"
    engine = create_engine(url.replace("postgresql://", "postgresql+psycopg2://"))
    with closing(engine.connect()) as connection:
        rows = [tuple(row) for row in connection.execute(text(statement))]
    engine.dispose()
    return rows


@contextmanager
def run_cluster_processes():
    """Run a scheduler and a worker for the duration of the block, if the environment names a cluster."""
    commands = (
        [["scheduler"], ["worker", "--concurrency", "1"]] if "KINSPACE_DATABASE_URL" in os.environ else []
    )
    processes = [psutil.Popen([EXECUTABLE, *command]) for command in commands]
    try:
        yield
    finally:
        for process in processes:
            for member in [process, *process.children(recursive=True)]:
                member.kill()
            process.wait()


def describe_collection(name):
    """Return everything that the collection `name` serves, as JSON values."""
    with Client(name) as client:
        images = list(client.images())
        description = {
            "images": images,
            "searches": [client.neighbours(image.image, 3) for image in images[::4]],
            "models": client.models(),
            "imports": client.imports(),
            "respondents": client.respondents(),
            "studies": client.studies(),
            "tokens": client.tokens(),
            "sources": client.status().sources,
        }
    return {
        key: [record.model_dump(mode="json") for record in records] for key, records in description.items()
    }


def list_feature_keys():
    """Return the key under which each extractor of the built-in recipes stores features. Needs an empty store."""
    with Client() as client:
        for recipe in KEYED_RECIPES:
            client.retrain(recipe)
    return [identity for (identity,) in run_query("SELECT identity FROM extractors ORDER BY id")]


def list_api_items(openapi):
    """Flatten an OpenAPI document to one line for each parameter, request field and response field."""

    def iter_fields(schema, prefix):
        if "$ref" in schema:
            schema = openapi["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        if "type" in schema:
            yield f"{prefix}: {schema['type']}"
        yield from (f"{prefix} = {value}" for value in schema.get("enum", []))
        for name, field in schema.get("properties", {}).items():
            yield from iter_fields(field, f"{prefix}.{name}")
            if name in schema.get("required", []) and " response " not in prefix:
                yield f"{prefix}.{name} is required"
        for variant in (*schema.get("anyOf", []), *schema.get("oneOf", [])):
            yield from iter_fields(variant, prefix)
        for key in ("items", "additionalProperties", "contentSchema"):
            if isinstance(schema.get(key), dict):
                yield from iter_fields(schema[key], f"{prefix}[]")

    items = set()
    for path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            items.add(route := f"{method.upper()} {path}")
            for parameter in operation.get("parameters", []):
                prefix = f"{route} {parameter['in']}.{parameter['name']}"
                items.update(iter_fields(parameter["schema"], prefix))
                items.update([f"{prefix} is required"] if parameter.get("required") else [])
            bodies = {
                f"response {code}": body for code, body in operation["responses"].items() if code < "400"
            }
            for label, body in (bodies | {"request": operation.get("requestBody", {})}).items():
                for content in body.get("content", {}).values():
                    items.update(iter_fields(content.get("schema", {}), f"{route} {label} body"))
    return sorted(items)
