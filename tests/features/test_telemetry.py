import os
import subprocess
import sys

import pytest

# It exits before ONNX Runtime loads, so a failing run sends no telemetry either.
SCRIPT = """
import os, sys

class Finder:
    def find_spec(self, name, *args):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)

sys.meta_path.insert(0, Finder())
import {module}
import onnxruntime
"""


@pytest.mark.parametrize("module", ["kinspace.features.networks.runtime", "kinspace.features.registry"])
def test_telemetry_is_disabled_before_onnxruntime_is_imported(module):
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    command = [sys.executable, "-c", SCRIPT.format(module=module)]
    assert subprocess.check_output(command, env=environment, text=True).strip() == "1"
