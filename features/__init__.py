"""Feature extractors, which convert an image into named arrays called blocks."""

import os

# ONNX Runtime reads this once, at its first import, which `networks.runtime` or a plugin triggers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
