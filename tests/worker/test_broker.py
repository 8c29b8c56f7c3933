"""The broker's connection, against a Redis that accepts only TLS."""

import asyncio
import os
import shlex
import socket
import subprocess
import sys
from contextlib import closing, suppress
from types import SimpleNamespace

import kombu.pools
import pytest
import redis
from flower.utils.broker import Broker
from kombu.exceptions import OperationalError
from programs import find_program
from support.sites import wait_until

from kinspace.core.errors import SetupError, UnavailableError
from kinspace.core.settings import Settings
from kinspace.db.tables import QueueName
from kinspace.worker.celery_app import BrokerQueue, create_celery_app


@pytest.fixture(scope="module")
def tls_redis(tmp_path_factory):
    """A Redis server whose self-signed certificate is valid for 127.0.0.1, but not for localhost."""
    directory = tmp_path_factory.mktemp("tls")
    certificate, key = directory / "certificate.pem", directory / "key.pem"
    options = shlex.split(
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        ["openssl", *options, "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--bind 127.0.0.1 --port 0 --tls-port {port} --tls-auth-clients no".split()
    command = [find_program("redis-server"), *options, "--tls-cert-file", certificate, "--tls-key-file", key]
    url = f"rediss://127.0.0.1:{port}/0?ssl_ca_certs={certificate}"

    def ping_server():
        with suppress(redis.ConnectionError):
            return client.ping()

    with (
        subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as process,
        redis.Redis.from_url(url) as client,
    ):
        try:
            wait_until(ping_server, 30)
            yield SimpleNamespace(url=url, client=client)
        finally:
            process.kill()


def send_job(url):
    # kombu's process-wide pools would reuse a connection that was opened with other TLS options.
    kombu.pools.reset()
    with closing(BrokerQueue(Settings(broker_url=url))) as queue:
        queue.send(1, "place", QueueName.BULK)
        return queue.count_messages(QueueName.BULK)


def connect_as_worker(url):
    with create_celery_app(Settings(broker_url=url)).connection_for_read() as connection:
        return connection.default_channel.client.llen(QueueName.BULK.value)


def connect_as_flower(url):
    app = create_celery_app(Settings(broker_url=url))
    broker = Broker(app.connection().as_uri(include_password=True), broker_use_ssl=app.conf.broker_use_ssl)
    return asyncio.run(broker.queues([QueueName.BULK.value]))[0]["messages"]


def test_private_ca_is_trusted(tls_redis):
    tls_redis.client.flushall()
    assert [connect(tls_redis.url) for connect in (send_job, connect_as_worker, connect_as_flower)] == [
        1,
        1,
        1,
    ]


@pytest.mark.parametrize("connect", [send_job, connect_as_worker, connect_as_flower])
def test_untrusted_certificate_and_wrong_hostname_are_rejected(tls_redis, connect):
    errors = (UnavailableError, redis.ConnectionError, OperationalError)
    with pytest.raises(errors, match=r"self.signed certificate"):
        connect(tls_redis.url.partition("?")[0])
    with pytest.raises(errors, match="Hostname mismatch"):
        connect(tls_redis.url.replace("127.0.0.1", "localhost"))


@pytest.mark.parametrize(
    "option", ["ssl_cert_reqs=none", "ssl_check_hostname=false", "ssl_ca_certs=missing.pem"]
)
def test_invalid_tls_option_is_named(option):
    with pytest.raises(SetupError, match=option):
        create_celery_app(Settings(broker_url=f"rediss://127.0.0.1/0?{option}"))


def test_celery_environment_variables_are_ignored(tls_redis, monkeypatch):
    other_url = tls_redis.url.replace("/0?", "/1?")
    for name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL"):
        monkeypatch.setenv(f"CELERY_{name}", other_url)
    for name in ("RESULT_BACKEND", "CONFIG_MODULE", "LOADER"):
        monkeypatch.setenv(f"CELERY_{name}", "missing_module")
    tls_redis.client.flushall()
    assert [connect(tls_redis.url) for connect in (send_job, connect_as_worker, connect_as_flower)] == [
        1,
        1,
        1,
    ]
    assert list(tls_redis.client.info("keyspace")) == ["db0"]
    assert os.environ["CELERY_BROKER_URL"] == other_url


def test_worker_process_consumes_over_tls(tls_redis, tmp_path):
    tls_redis.client.flushall()
    environment = os.environ | {
        "KINSPACE_BROKER_URL": tls_redis.url,
        "CELERY_BROKER_URL": tls_redis.url.replace("/0?", "/1?"),
        "CELERY_RESULT_BACKEND": "missing_module",
    }
    command = [
        sys.executable,
        "-P",
        "-m",
        "kinspace.worker.celery_worker",
        str(os.getpid()),
        "test",
        QueueName.BULK.value,
        "1",
        "0",
    ]
    send_job(tls_redis.url)
    with subprocess.Popen(command, env=environment, cwd=tmp_path) as process:
        try:
            wait_until(lambda: process.poll() is not None or not tls_redis.client.llen(QueueName.BULK.value))
            assert process.poll() is None
        finally:
            process.terminate()
    assert "db1" not in tls_redis.client.info("keyspace")
