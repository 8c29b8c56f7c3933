"""Extracting and running the shell commands of a documentation page."""

import os
import re
import subprocess
from pathlib import Path

from .sites import KINSPACE_EXECUTABLE

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def read_shell_steps(page):
    """Return the shell commands under each second-level heading of `page`, by heading."""
    sections = re.split(r"^## (.*)\n", (DOCS_DIRECTORY / page).read_text("utf-8"), flags=re.MULTILINE)[1:]
    steps = {
        heading: "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
        for heading, text in zip(sections[::2], sections[1::2], strict=True)
    }
    return {heading: commands for heading, commands in steps.items() if commands}


def run_shell_commands(commands, directory, variables):
    """Run `commands` with bash in `directory`, assert that they succeed, and return their stdout."""
    path = {"PATH": os.pathsep.join([os.path.dirname(KINSPACE_EXECUTABLE), os.environ["PATH"]])}
    process = subprocess.run(
        ["bash", "-ec", commands],
        cwd=directory,
        env=os.environ | path | variables,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout
