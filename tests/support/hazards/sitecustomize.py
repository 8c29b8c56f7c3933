"""Fault injection for the cluster's workers: decoding an image with a marker suffix kills or delays the process."""

import os
import signal
import time

from PIL import Image

_original_open = Image.open


def _open_with_faults(file, *arguments, **options):
    data = file.getvalue() if hasattr(file, "getvalue") else b""
    if data.endswith(b"crash"):
        os.kill(os.getpid(), signal.SIGKILL)
    if data.endswith(b"slow"):
        with open(os.environ["SLOW_LOG"], "a") as log:
            log.write("decoded\n")
        time.sleep(2.5 * float(os.environ["KINSPACE_LEASE_SECONDS"]))
    return _original_open(file, *arguments, **options)


Image.open = _open_with_faults
