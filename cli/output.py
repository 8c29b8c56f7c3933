"""Command output: results go to stdout, and progress and messages to stderr."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import typer

from ..client import client as client_module
from ..core.schemas import base

_BAR_DELAY_SECONDS = 1.5
_MIN_LINE_INTERVAL_SECONDS = 5

_ProgressCallback = Callable[[str, int, int], None]

PARTIAL_FAILURE_EXIT_CODE = 3


@contextmanager
def open_client(collection: str, **options: Any) -> Iterator[client_module.Client]:
    """Yield a client for `collection` that reports progress and messages on stderr."""
    with (
        _display_progress(print_message) as progress,
        client_module.Client(collection, progress=progress, notify=print_message, **options) as client,
    ):
        yield client


def print_message(message: str) -> None:
    """Print `message` to stderr."""
    print(_escape_control_characters(message), file=sys.stderr)


def print_result(result: Any, as_json: bool, lines: Iterable[str]) -> None:
    """Print `result` as JSON if `as_json` is set, and otherwise `lines`.

    `result` is a pydantic model, or a list or dictionary that may contain models.
    """
    if as_json:
        print(json.dumps(result, indent=2, default=lambda record: record.model_dump(mode="json")))
    else:
        for line in lines:
            print(_escape_control_characters(line))
    sys.stdout.flush()


def format_table(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    """Yield `rows` as lines with aligned columns. The first row holds the headings."""
    cells = [
        ["-" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def print_warnings(warnings: Iterable[str | None]) -> None:
    """Print each non-empty item of `warnings` to stderr."""
    for warning in filter(None, warnings):
        print_message(f"warning: {warning}")


def exit_on_failures(failures: Sequence[base.Failure]) -> None:
    """Print each of `failures` and, if there are any, exit with `PARTIAL_FAILURE_EXIT_CODE`."""
    for failure in failures:
        print_message(f"failed: {failure.image}: {failure.cause}")
    if failures:
        raise typer.Exit(PARTIAL_FAILURE_EXIT_CODE)


def create_line_reporter(
    print_line: Callable[[str], None], clock: Callable[[], float] = time.monotonic
) -> _ProgressCallback:
    """Return a progress callback that calls `print_line`, at an interval that grows with the stage's duration."""
    stage, printed_at = _StageProgress(), 0.0

    def report_progress(name: str, completed_count: int, total_count: int) -> None:
        nonlocal printed_at
        stage.update(name, completed_count, total_count, now := clock())
        if now - max(printed_at, stage.started_at) > max(
            _MIN_LINE_INTERVAL_SECONDS, stage.elapsed_seconds / 20
        ):
            printed_at = now
            print_line(f"{name}: {stage.summary}")

    return report_progress


@contextmanager
def _display_progress(print_line: Callable[[str], None]) -> Iterator[_ProgressCallback]:
    """Yield a progress callback that draws a bar if stderr is a terminal, and otherwise calls `print_line`."""
    if not sys.stderr.isatty():
        yield create_line_reporter(print_line)
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[count]}")
    display = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    stage = _StageProgress()

    def update_bar(name: str, completed_count: int, total_count: int) -> None:
        if name != stage.name:
            for task in display.task_ids:
                display.remove_task(task)
        stage.update(name, completed_count, total_count, time.monotonic())
        if stage.elapsed_seconds > _BAR_DELAY_SECONDS:
            task = display.task_ids[0] if display.task_ids else display.add_task(name, total=None, count="")
            display.update(
                task, completed=stage.completed_count, total=total_count or None, count=stage.summary
            )
            display.start()

    try:
        yield update_bar
    finally:
        if display.live.is_started:
            display.stop()


@dataclass
class _StageProgress:
    """The progress of the current stage. `completed_count` never decreases, even if work is added to the queue."""

    name: str = ""
    started_at: float = 0
    initial_count: int = 0
    completed_count: int = 0
    total_count: int = 0
    elapsed_seconds: float = 0

    def update(self, name: str, completed_count: int, total_count: int, now: float) -> None:
        """Record the counts at the time `now`. A different `name` starts a new stage."""
        if name != self.name:
            self.name, self.started_at, self.initial_count, self.completed_count = (
                name,
                now,
                completed_count,
                completed_count,
            )
        self.completed_count, self.total_count, self.elapsed_seconds = (
            max(completed_count, self.completed_count),
            total_count,
            now - self.started_at,
        )

    @property
    def summary(self) -> str:
        """The counts as text, with the estimated remaining time once there is a rate to extrapolate."""
        text = (
            f"{self.completed_count:,} of {self.total_count:,}"
            if self.total_count
            else f"{self.completed_count:,}"
        )
        if not self.initial_count < self.completed_count < self.total_count:
            return text
        remaining_seconds = (
            self.elapsed_seconds
            * (self.total_count - self.completed_count)
            / (self.completed_count - self.initial_count)
        )
        return f"{text}, about {_format_duration(remaining_seconds)} left"


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def _escape_control_characters(text: str) -> str:
    """Escape the control characters in `text`, so that user data cannot inject terminal escape sequences."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
