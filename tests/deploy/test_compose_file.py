import os
import stat

import pytest
from compose import Compose
from dotenv import dotenv_values
from env_file import SECRET_NAMES, write_secrets
from programs import DeployError, get_compose_program, is_docker_available

pytestmark = pytest.mark.servers


@pytest.fixture
def compose(tmp_path, monkeypatch):
    for name in {*SECRET_NAMES, "API_PORT", "FLOWER_PORT", "S3_PORT"} & set(os.environ):
        monkeypatch.delenv(name)
    return Compose(get_compose_program(native=not is_docker_available()), write_secrets(tmp_path / ".env"))


@pytest.mark.parametrize("secret", SECRET_NAMES)
def test_config_fails_if_secret_is_missing(compose, secret):
    lines = compose.env_file.read_text().splitlines()
    compose.env_file.write_text("\n".join(line for line in lines if not line.startswith(secret)))
    with pytest.raises(DeployError, match=secret):
        compose.read_config()


def test_only_api_flower_and_minio_publish_loopback_ports(compose):
    published_port = {
        (name, port.get("host_ip"), port["published"])
        for name, service in compose.read_config()["services"].items()
        for port in service.get("ports", [])
    }
    assert published_port == {
        ("api", "127.0.0.1", "8000"),
        ("flower", "127.0.0.1", "5555"),
        ("minio", "127.0.0.1", "9000"),
    }


def test_all_services_except_migrate_have_health_check_and_restart_policy(compose):
    services = compose.read_config()["services"]
    restarted_services = {
        name
        for name, service in services.items()
        if "healthcheck" in service and service["restart"] == "unless-stopped"
    }
    assert restarted_services == {"postgres", "redis", "minio", "api", "scheduler", "worker", "flower"}
    assert set(services) - restarted_services == {"migrate"}


def test_write_secrets_is_random_private_and_idempotent(tmp_path):
    path = tmp_path / ".env"
    path.write_text("REDIS_PASSWORD=\nAPI_PORT=8080\nKINSPACE_TOKEN=mine")
    values = dotenv_values(write_secrets(path))
    assert (values["API_PORT"], values["KINSPACE_TOKEN"]) == ("8080", "mine")
    assert len({values[name] for name in SECRET_NAMES} - {""}) == len(SECRET_NAMES)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert dotenv_values(write_secrets(path)) == values
    assert (
        dotenv_values(write_secrets(tmp_path / "other"))["POSTGRES_PASSWORD"] != values["POSTGRES_PASSWORD"]
    )


def test_aws_settings_are_passed_to_services_only_if_set(compose, tmp_path):
    with compose.env_file.open("a") as file:
        file.write(f"\nAWS_PROFILE=shop\nAWS_FOLDER={tmp_path}\n")
    services, config = compose.read_services(), compose.read_config()["services"]
    for name in ("api", "scheduler", "worker"):
        assert services[name].environment["AWS_PROFILE"] == "shop"
        assert "AWS_REGION" not in services[name].environment
        assert {volume["target"]: volume["source"] for volume in config[name]["volumes"]}["/aws"] == str(
            tmp_path
        )
