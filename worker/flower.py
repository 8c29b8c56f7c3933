"""Flower with password authentication. It runs in this process, so that no secret is on a command line."""

import hmac
import logging
import secrets
import socket
from base64 import b64encode
from typing import Any

from celery import Celery
from flower.api.tasks import GetQueueLengths
from flower.app import Flower
from flower.options import options
from flower.urls import settings as web_settings
from flower.views import BaseHandler
from flower.views.broker import BrokerView
from tornado.httpserver import HTTPServer
from tornado.httputil import HTTPServerRequest
from tornado.web import RequestHandler

from ..db.tables import QueueName

USERNAME = "kinspace"


def serve_flower(celery: Celery, password: str, listener: socket.socket) -> None:
    """Serve a read-only Flower on `listener` until the process is terminated."""
    # The database decides what runs, so a task that was revoked here would only be sent again.
    options.read_only = True
    # The workers are already configured to send events.
    options.enable_events = False
    # A restarted worker has a new name.
    options.purge_offline_workers = 600
    options.tasks_columns = "name,args,state,result,exception,received,runtime,worker"
    logging.getLogger("tornado.access").setLevel(logging.WARNING)
    flower = _AuthenticatedFlower(celery, password)
    listener.setblocking(False)
    HTTPServer(flower, max_body_size=2**20).add_socket(listener)
    try:
        flower.start()
    finally:
        flower.stop()


class _AllQueuesHandler(BaseHandler):
    """Lists every queue. Flower lists only those of inspected workers, which hides a queue with no consumer."""

    def get_active_queue_names(self) -> list[str]:
        return [queue_name.value for queue_name in QueueName]


class _BrokerPageHandler(_AllQueuesHandler, BrokerView):
    pass


class _QueueLengthsHandler(_AllQueuesHandler, GetQueueLengths):
    pass


class _AuthChallengeHandler(RequestHandler):
    """Responds with 401 and an HTTP Basic challenge."""

    def check_xsrf_cookie(self) -> None:
        """Skip the XSRF check, because this handler has no side effects."""

    def prepare(self) -> None:
        self.set_status(401)
        self.set_header("WWW-Authenticate", 'Basic realm="Kinspace", charset="UTF-8"')
        self.finish(f"Give the user {USERNAME} and KINSPACE_FLOWER_PASSWORD.\n")


class _AuthenticatedFlower(Flower):
    """Checks the password before routing, and passes Flower internal credentials that never leave the process.

    Flower's authentication leaves /metrics public, and responds to a non-ASCII password with a traceback.
    """

    def __init__(self, celery: Celery, password: str) -> None:
        internal_credentials = f"{USERNAME}:{secrets.token_hex()}"
        self._expected_header, self._internal_header = (
            _encode_basic_auth(f"{USERNAME}:{password}"),
            _encode_basic_auth(internal_credentials),
        )
        options.basic_auth = [internal_credentials]
        super().__init__(options, celery, **web_settings)
        self.add_handlers(
            ".*", [("/broker", _BrokerPageHandler), ("/api/queues/length", _QueueLengthsHandler)]
        )

    def find_handler(self, request: HTTPServerRequest, **kwargs: Any) -> Any:
        header = request.headers.get("Authorization", "")
        if hmac.compare_digest(header.encode(), self._expected_header.encode()):
            request.headers["Authorization"] = self._internal_header
        elif request.path != "/healthcheck":
            return self.get_handler_delegate(request, _AuthChallengeHandler)
        return super().find_handler(request, **kwargs)


def _encode_basic_auth(credentials: str) -> str:
    return "Basic " + b64encode(credentials.encode(errors="surrogateescape")).decode()
