import tracemalloc
from contextlib import closing

from kinspace.client.files import open_multipart
from kinspace.client.transport import Connection
from kinspace.core.schemas.images import Receipts
from kinspace.core.settings import Settings


def test_upload_is_not_buffered_in_memory(tmp_path):
    size = 2**24
    (tmp_path / "film.mov").write_bytes(bytes(size))
    with closing(Connection(Settings(home=tmp_path / "home"), "films", None, None)) as api:
        for _ in ("warm-up", "measurement"):
            tracemalloc.start()
            try:
                with open_multipart({"film.mov": tmp_path / "film.mov"}) as request:
                    assert (
                        api.send_request(Receipts, "POST", "images", **request).files[0].status == "skipped"
                    )
                peak_bytes = tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
    assert peak_bytes < size / 2
