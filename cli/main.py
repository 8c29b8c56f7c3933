"""The entry point of the `kinspace` command."""

import gc
import sys

from typer import Typer

from ..core.errors import KinspaceError
from ..core.process import mark_process_dedicated
from .commands import images, imports, models, processes, run, search, studies
from .output import print_message

app = Typer(
    help="Learn a human similarity space from a few judged images, and place every new image in it.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command_group in (
    run.app,
    images.app,
    imports.app,
    imports.history_app,
    models.app,
    search.app,
    search.tokens_app,
    studies.app,
    processes.app,
):
    app.add_typer(command_group)


def main() -> None:
    """Run the command line. A `KinspaceError` is printed to stderr, and the exit code is 1."""
    mark_process_dedicated()
    # Garbage collection during imports and at exit would take a third of a short command's time.
    gc.set_threshold(500_000)
    # httpx imports its command line, and with it Pygments, but tolerates the failure of that import.
    sys.modules.setdefault("httpx._main", None)  # pyright: ignore[reportArgumentType]
    try:
        app(prog_name="kinspace")
    except KinspaceError as error:
        print_message(f"error: {error}")
        sys.exit(1)
    finally:
        gc.freeze()
