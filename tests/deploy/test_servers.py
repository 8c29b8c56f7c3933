import os
import subprocess
import sys
from contextlib import closing

import programs
import psycopg2
import pytest
import redis
from ports import is_port_free
from servers import SERVER_NAMES, Servers
from support.sites import wait_until

pytestmark = pytest.mark.servers

PARENT_SCRIPT = """
import pathlib, sys
from servers import Servers
with Servers(pathlib.Path(sys.argv[1])) as servers:
    print(*servers.ports.values(), flush=True)
    input()
"""


@pytest.fixture(scope="module")
def dedicated_servers(tmp_path_factory):
    """Servers that only this module uses, because its tests kill them."""
    with Servers(tmp_path_factory.mktemp("servers")) as servers:
        yield servers


def query_scalar(environment, statement):
    """Execute `statement` in the database of `environment`, and return the first value of the first row."""
    with closing(psycopg2.connect(environment["KINSPACE_DATABASE_URL"])) as connection, connection:
        cursor = connection.cursor()
        cursor.execute(statement)
        return cursor.fetchone()[0]


def test_installations_have_separate_databases_and_buckets(dedicated_servers):
    first, second = (
        dedicated_servers.create_environment("first"),
        dedicated_servers.create_environment("second"),
    )
    assert dedicated_servers.create_environment("first") == first
    differing_names = {name for name in first if first[name] != second[name]}
    assert differing_names == {"KINSPACE_DATABASE_URL", "KINSPACE_BROKER_URL", "KINSPACE_S3_BUCKET"}


def test_postgres_and_redis_require_passwords(dedicated_servers):
    with pytest.raises(psycopg2.OperationalError, match="password"):
        psycopg2.connect(
            host="127.0.0.1", port=dedicated_servers.ports["postgres"], user="kinspace", password="wrong"
        )
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", dedicated_servers.ports["redis"], retry=None).ping()


def test_restart_after_kill_keeps_postgres_data_and_empties_redis(dedicated_servers):
    environment = dedicated_servers.create_environment()
    query_scalar(environment, "CREATE TABLE kept AS SELECT 7 AS number; SELECT 1")
    redis.Redis.from_url(environment["KINSPACE_BROKER_URL"]).set("lost", 1)
    for server in SERVER_NAMES:
        dedicated_servers.kill(server)
        wait_until(lambda server=server: is_port_free(dedicated_servers.ports[server]))
    dedicated_servers.start(*SERVER_NAMES)
    assert query_scalar(environment, "SELECT number FROM kept") == 7
    assert redis.Redis.from_url(environment["KINSPACE_BROKER_URL"]).dbsize() == 0


def test_servers_exit_when_parent_is_killed(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(programs.REPOSITORY_ROOT / "deploy")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", PARENT_SCRIPT, tmp_path], env=environment, **pipes
    ) as parent:
        bound_ports = [port for port in map(int, parent.stdout.readline().split()) if not is_port_free(port)]
        parent.kill()
    assert len(bound_ports) == len(SERVER_NAMES)
    wait_until(lambda: all(map(is_port_free, bound_ports)))


def test_missing_programs_error_names_micromamba_and_docker(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "SERVICES_DIRECTORY", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(programs.DeployError, match=r"Install micromamba.*Docker"):
        programs.find_program("postgres")
