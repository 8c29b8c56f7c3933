"""A customer's S3 service: a second MinIO, whose credentials Kinspace gets only through AWS profiles."""

import secrets
from urllib.parse import urlsplit

from minio import MinioAdmin
from minio.credentials import StaticProvider
from servers import Servers

from kinspace.core.settings import Settings
from kinspace.storage.s3 import S3Client

from .clusters import Bucket

_ALLOW_READ = {"Effect": "Allow", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": ["arn:aws:s3:::*"]}
_DENY_PRIVATE = {"Effect": "Deny", "Action": ["s3:GetObject"], "Resource": ["arn:aws:s3:::*/private/*"]}


class Customer:
    """Runs the MinIO server, and writes the AWS profiles `shop` and `reader` to `aws_config`.

    `shop` sets the endpoint and assumes a role through this MinIO's STS. `reader` has static keys. Both are
    read-only, and are denied objects in a directory named `private`. The cluster can use them too:
    `client.watch(customer.create_bucket(PREFIX).location, profile=customer.profile)`.
    """

    profile = "shop"

    def __init__(self, directory, aws_config):
        self._servers, self._config = Servers(directory, only=("minio",)), aws_config
        self.endpoint = f"http://127.0.0.1:{self._servers.ports['minio']}"
        self.key, self.secret = "reader", secrets.token_hex(16)

    def __enter__(self):
        self._servers.__enter__()
        environment = self._servers.services["minio"].environment
        user, password = environment["MINIO_ROOT_USER"], environment["MINIO_ROOT_PASSWORD"]
        self._s3 = S3Client(Settings(s3_endpoint=self.endpoint, s3_access_key=user, s3_secret_key=password))
        admin = MinioAdmin(
            endpoint=urlsplit(self.endpoint).netloc, credentials=StaticProvider(user, password), secure=False
        )
        admin.policy_add(
            "reading", policy={"Version": "2012-10-17", "Statement": [_ALLOW_READ, _DENY_PRIVATE]}
        )
        admin.user_add(self.key, self.secret)
        admin.policy_set("reading", user=self.key)
        self._config.write_text(
            f"[profile reader]\nendpoint_url = {self.endpoint}\n"
            f"aws_access_key_id = {self.key}\naws_secret_access_key = {self.secret}\n"
            f"[profile {self.profile}]\nendpoint_url = {self.endpoint}\nregion = us-east-1\n"
            "source_profile = reader\nrole_arn = arn:aws:iam::123456789012:role/catalogue\n"
        )
        return self

    def __exit__(self, *exception_info):
        self._servers.__exit__(*exception_info)

    def create_bucket(self, prefix, name="catalogue"):
        """Return a `Bucket` for `prefix` that writes with the customer's root credentials."""
        return Bucket(self._s3, prefix, name)
