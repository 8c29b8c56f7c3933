"""Data of schema version 1: opened embedded, migrated in Postgres, and restored from a backup."""

import json
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest
from alembic import command
from alembic.config import Config
from programs import find_program
from servers import Servers
from sqlalchemy import MetaData, create_engine, text
from support.sites import Deployment

from kinspace.core.errors import SetupError
from kinspace.db import schema
from kinspace.scheduler.backfill import maintain_indexes
from kinspace.storage.object_store import get_image_key


@pytest.fixture
def version_1_directory(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "release/1.tar.xz") as archive:
        archive.extractall(tmp_path / "first")
    return tmp_path / "first"


def assert_recorded_results(deployment, version_1_directory):
    for name in ("coords", "answers"):
        expected = json.loads((version_1_directory / f"{name}.json").read_text())
        with deployment.open_client(name) as client:
            added_fields = {"metadata": True, "placement": {"warning"}}
            assert [image.model_dump(exclude=added_fields) for image in client.images()] == expected["images"]
            for search in expected["searches"]:
                distances = {
                    hit.image: hit.distance
                    for hit in client.neighbours(search["query"]["image"], 3).neighbours
                }
                assert distances == pytest.approx(
                    {hit["image"]: hit["distance"] for hit in search["neighbours"]}, abs=1e-4
                )
            assert client.report().verdict == expected["verdict"]
            assert [study_info.link for study_info in client.studies()] == expected["studies"]


def test_version_1_home_gives_recorded_results_and_stays_usable(version_1_directory):
    deployment = Deployment(version_1_directory)
    assert_recorded_results(deployment, version_1_directory)
    with deployment.open_client("coords") as client, deployment.open_context() as context:
        (expected,) = json.loads((version_1_directory / "coords.json").read_text())["placed"]["placements"]
        (version_1_directory / "again.jpg").write_bytes(
            context.store.get(get_image_key(client.image(expected["image"]).digest))
        )
        # The network's floating-point rounding depends on the CPU.
        (placement,) = client.place(version_1_directory / "again.jpg").placements
        assert placement.coordinates == pytest.approx(expected["coordinates"], abs=0.3)
        client.add(version_1_directory / "again.jpg")
        assert client.neighbours(expected["image"], 1).neighbours[0].image == "again.jpg"
        client.export_model(version_1_directory / "model")
        assert client.import_model(version_1_directory / "model").placed == 15
        assert "Kinspace" in client.report(version_1_directory / "report.html").methods_paragraph
    with deployment.open_client("answers") as client:
        assert client.erase_respondent("r1").anchors == 0


def copy_into_postgres(home, context):
    """Copy the embedded data in `home` to the database and store of `context`, at schema version 1."""
    source_engine, source_metadata, target_metadata = (
        create_engine(f"sqlite:///{home}/kinspace.db"),
        MetaData(),
        MetaData(),
    )
    with context.database.engine.begin() as target_connection, source_engine.connect() as source_connection:
        config = Config(attributes={"connection": target_connection})
        config.set_main_option("script_location", str(Path(schema.__file__).with_name("migrations")))
        command.upgrade(config, "1")
        target_connection.execute(text("DELETE FROM collections"))
        source_metadata.reflect(source_connection)
        target_metadata.reflect(target_connection)
        for table in source_metadata.sorted_tables:
            for row in (
                source_connection.execute(table.select()).mappings()
                if table.name != "alembic_version"
                else ()
            ):
                point = {"point": np.frombuffer(row["point"], "<f4")} if "point" in row else {}
                target_connection.execute(target_metadata.tables[table.name].insert(), dict(row) | point)
            if "id" in table.c:
                target_connection.execute(
                    text(f"SELECT setval('{table.name}_id_seq', max(id)) FROM {table.name}")
                )
    source_engine.dispose()
    for file in (home / "objects").rglob("*"):
        if file.is_file():
            context.store.put(file.relative_to(home / "objects").as_posix(), file.read_bytes())


def run_postgres_tool(servers, name, deployment, **run_options):
    if not servers.native:
        pytest.skip("pg_dump and pg_restore are installed only with the native servers.")
    options = ["--format", "custom", "--dbname", deployment.variables["KINSPACE_DATABASE_URL"]]
    return subprocess.run(
        [find_program(name), *options], check=True, stdout=subprocess.PIPE, **run_options
    ).stdout


def test_migrated_cluster_and_restored_backup_give_recorded_results(version_1_directory, servers, tmp_path):
    deployment = Deployment(
        tmp_path / "old", **servers.create_environment("upgraded"), KINSPACE_INDEX_FROM="5"
    )
    with deployment.open_context() as context:
        copy_into_postgres(version_1_directory / "home", context)
        with pytest.raises(SetupError, match="kinspace migrate"):
            deployment.open_client()
        assert deployment.run_cli_json("migrate") == {"found": 1, "schema": schema.SCHEMA_VERSION}
        assert maintain_indexes(context)
        assert_recorded_results(deployment, version_1_directory)
        dump, bucket = run_postgres_tool(servers, "pg_dump", deployment), context.settings.s3_bucket
        with context.s3.use_client(bucket) as s3:
            keys = [entry.object_name for entry in s3.list_objects(bucket, recursive=True)]
        objects = {key: context.store.get(key) for key in keys}

    with Servers(tmp_path / "empty") as empty_servers:
        restored = Deployment(tmp_path / "restored", **empty_servers.create_environment())
        run_postgres_tool(empty_servers, "pg_restore", restored, input=dump)
        with restored.open_context() as context:
            for key, data in objects.items():
                context.store.put(key, data)
        assert_recorded_results(restored, version_1_directory)
