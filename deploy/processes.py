"""Child processes that are stopped when their parent exits."""

import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
from programs import DeployError


class Watchdog:
    """Runs `command` when this process exits, even by SIGKILL, by waiting for a pipe to close."""

    def __init__(self, *command: str) -> None:
        self._shell = subprocess.Popen(
            ["sh", "-c", 'read _; "$@"', "watchdog", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def cancel(self) -> None:
        """Stop the watchdog without running its command."""
        with self._shell:
            self._shell.kill()


class Process:
    """A child process that runs in `directory`, appends its output to `log_path`, and stops on `stop_signal`."""

    def __init__(
        self,
        command: Sequence[str | Path],
        directory: Path,
        environment: Mapping[str, str],
        log_path: Path,
        stop_signal: signal.Signals = signal.SIGTERM,
    ) -> None:
        self.log_path, self._stop_signal = log_path, stop_signal
        with log_path.open("ab") as output:
            # A new session shields the child from Ctrl-C, so the parent controls the shutdown order.
            self._popen = subprocess.Popen(
                command,
                cwd=directory,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.pid = self._popen.pid
        self._watchdog = Watchdog("kill", "-s", stop_signal.name.removeprefix("SIG"), str(self.pid))

    def is_running(self) -> bool:
        """Return True if the process has not exited."""
        if self._popen.poll() is None:
            return True
        # The PID may be reused, so the watchdog must not signal it.
        self._watchdog.cancel()
        return False

    def check_running(self) -> None:
        """Raise DeployError with the end of the log if the process has exited."""
        if not self.is_running():
            raise self._build_exit_error()

    def wait_for_success(self) -> None:
        """Wait for the process to exit. Raise DeployError if its exit code is not 0."""
        exit_code = self._popen.wait()
        self._watchdog.cancel()
        if exit_code:
            raise self._build_exit_error()

    def request_stop(self) -> None:
        """Send the stop signal without waiting."""
        self._popen.send_signal(self._stop_signal)

    def wait_or_kill(self) -> None:
        """Wait up to 20 seconds for the process to exit, then kill it."""
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(20)
        self.kill()

    def kill(self) -> None:
        """Send SIGKILL to the process and all its descendants, and wait for them to exit.

        Signalling the process group is not enough, because Postgres's children are in other groups.
        """
        if not self.is_running():
            return
        parent = psutil.Process(self.pid)
        parent.suspend()
        tree = [*parent.children(recursive=True), parent]
        for process in tree:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._watchdog.cancel()
        self._popen.wait()
        wait_until(lambda: all(map(has_exited, tree)), f"{self.log_path.stem} did not exit")

    def _build_exit_error(self) -> DeployError:
        log_tail = "\n".join(self.log_path.read_text(errors="replace").splitlines()[-20:])
        return DeployError(
            f"{self.log_path.stem} exited with code {self._popen.returncode}. The end of {self.log_path}:\n{log_tail}"
        )


def stop_processes(processes: Sequence[Process]) -> None:
    """Send each of `processes` its stop signal, then wait for each to exit or kill it."""
    for process in processes:
        process.request_stop()
    for process in processes:
        process.wait_or_kill()


def has_exited(process: psutil.Process) -> bool:
    """Return True if `process` has exited. A zombie counts, because a container may have no process that reaps it."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition: Callable[[], bool], timeout_message: str, interval_seconds: float = 0.05) -> None:
    """Poll `condition` every `interval_seconds`. Raise DeployError with `timeout_message` after 120 seconds."""
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise DeployError(timeout_message)
        time.sleep(interval_seconds)
