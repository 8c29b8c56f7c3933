import json
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from kinspace.core.errors import SetupError
from kinspace.core.schemas.sources import Access
from kinspace.storage.account import S3Account


def test_container_credentials_are_refreshed_before_expiry(customer, collection, monkeypatch):
    customer.create_bucket(collection).put("a.png", b"a")
    credentials = {"AccessKeyId": customer.key, "SecretAccessKey": customer.secret, "Token": ""}

    class CredentialsHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            expiration = datetime.now(UTC) + timedelta(minutes=5)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(credentials | {"Expiration": expiration.isoformat()}).encode())

    with HTTPServer(("127.0.0.1", 0), CredentialsHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"http://127.0.0.1:{server.server_port}/")
        account = S3Account(Access(endpoint=customer.endpoint))
        assert [entry.key for entry in account.iter_objects("catalogue", f"{collection}/")] == [
            f"{collection}/a.png"
        ]
        credentials["SecretAccessKey"] = "the-next-secret"
        with pytest.raises(SetupError, match="SignatureDoesNotMatch") as exception_info:
            next(account.iter_objects("catalogue", collection))
        server.shutdown()
    assert "the-next-secret" not in str(exception_info.value)
