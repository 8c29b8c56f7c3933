"""Home directories that are full, read-only, on a network file system, or used concurrently."""

import os
import subprocess
from types import SimpleNamespace

import psutil
import pytest
from support.sites import KINSPACE_EXECUTABLE, write_noise_images

from kinspace import Client
from kinspace.core.errors import SetupError


def run_in_mount_namespace(directory, script):
    """Run the shell `script` in a private mount namespace, where it may mount on the subdirectory `disk`."""
    (directory / "disk").mkdir()
    if subprocess.run(["sh", "-c", "unshare -rm mount -t tmpfs none disk"], cwd=directory).returncode:
        pytest.skip("unprivileged mount namespaces are not available")
    variables = os.environ | {"KINSPACE_HOME": "disk/home", "K": KINSPACE_EXECUTABLE}
    command = ["unshare", "-rm", "sh", "-c", script]
    return subprocess.run(command, cwd=directory, env=variables, capture_output=True, text=True)


def test_full_or_read_only_disk_is_reported_and_loses_no_data(tmp_path, pebbles):
    process = run_in_mount_namespace(
        tmp_path,
        f"""
        mount -t tmpfs -o size=700k none disk
        $K add {pebbles.images}
        mount -o remount,size=50m,ro disk
        $K status
        mount -o remount,rw disk
        $K add {pebbles.images}
        """,
    )
    full_error, read_only_error = (line for line in process.stderr.splitlines() if line.startswith("error"))
    assert "No space left on device" in full_error or "its disk is full" in full_error
    assert "disk/home, is read-only" in read_only_error
    assert process.stdout == "100 added.\n"


@pytest.mark.parametrize(
    ("file_system", "is_rejected"), [("nfs4", True), ("fuse.sshfs", True), ("ext4", False)]
)
def test_home_on_network_file_system_is_rejected_before_writing(
    tmp_path, monkeypatch, file_system, is_rejected
):
    mounts = {"/": "nfs", str(tmp_path): file_system, str(tmp_path / "ho"): "cifs"}
    partitions = [
        SimpleNamespace(mountpoint=mount_point, fstype=fstype, opts="rw")
        for mount_point, fstype in mounts.items()
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: partitions)
    if is_rejected:
        with pytest.raises(SetupError, match="is on a network disk"):
            Client(home=tmp_path / "home")
    else:
        Client(home=tmp_path / "home").close()
    assert (tmp_path / "home").exists() != is_rejected


def test_concurrent_commands_on_new_home_all_succeed(embedded, tmp_path):
    directories = [
        write_noise_images(tmp_path / str(first_seed), range(first_seed, first_seed + 10))
        for first_seed in (0, 5, 10)
    ]
    processes = [embedded.start_cli("add", directory) for directory in directories]
    assert [(process.communicate()[1], process.returncode) for process in processes] == [("", 0)] * 3
    with embedded.open_client() as client:
        assert {image.image for image in client.images()} == {f"{seed}.png" for seed in range(20)}
