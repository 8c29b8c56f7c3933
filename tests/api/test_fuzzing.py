"""Requests that schemathesis generates from the OpenAPI schema. None may cause a server error."""

import os
import subprocess
import sys
from pathlib import Path

from support.sites import train_on_few_anchors


def test_generated_requests_cause_no_server_error(cluster, collection, pebbles, tmp_path):
    """Runs on Postgres, which is stricter than SQLite. Set FUZZ_EXAMPLES=50 for a more thorough run."""
    with cluster.open_client(collection) as client:
        train_on_few_anchors(client, pebbles)
        link = client.ask("Which?").link
    (tmp_path / "schemathesis.toml").write_text(
        f'[parameters]\ncollection = "{collection}"\nstudy = "{link.partition("=")[2]}"\n'
    )
    example_count = os.environ.get("FUZZ_EXAMPLES")
    process = subprocess.run(
        [
            *(Path(sys.executable).with_name("schemathesis"), "run", "--checks", "not_a_server_error"),
            *("--header", f"Authorization: Bearer {cluster.variables['KINSPACE_TOKEN']}", "--seed", "0"),
            *(
                "--max-examples",
                example_count or "3",
                "--phases",
                "coverage,fuzzing" if example_count else "fuzzing",
            ),
            f"{cluster.variables['KINSPACE_URL']}/openapi.json",
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout
    with cluster.open_client(collection) as client:
        client.cancel()
        client.retrain(None)
