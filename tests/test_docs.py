"""The documentation's examples run, its reference pages are complete, and its links resolve."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.manuals import read_shell_steps, run_shell_commands
from support.sites import write_files
from typer.main import get_command

from kinspace.cli.main import app
from kinspace.core.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]


def test_researcher_quickstart_and_python_examples_run(embedded):
    output = run_shell_commands(
        "".join(read_shell_steps("quickstart-researcher.md").values()), embedded.directory, embedded.variables
    )
    assert "can be trusted" in output and (embedded.directory / "why.png").exists()
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.DOTALL)
    with embedded.patch_environment():
        output = subprocess.check_output([sys.executable, "-c", "".join(examples)], cwd=embedded.directory)
    assert b"can be trusted" in output


def test_operator_quickstart_runs_on_cluster(cluster, pebbles, tmp_path):
    _, *steps = read_shell_steps("quickstart-operator.md").values()
    files = {f"photos/{file.name}": file for file in pebbles.few_files}
    write_files(tmp_path, files | {"coords.csv": pebbles.few, "new.jpg": pebbles.files[50]})
    output = run_shell_commands("".join(steps), tmp_path, cluster.variables | {"no_proxy": "127.0.0.1"})
    assert "24 placed" in output and output.count('"distance"') == 3 and '"status":"added"' in output


def test_triplet_examples_run():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/triplets.md").read_text("utf-8"), re.DOTALL)
    assert subprocess.check_output([sys.executable, "-c", "".join(examples)])


def test_every_command_is_documented():
    def iter_command_names(group, prefix=""):
        for name, command in getattr(group, "commands", {}).items():
            yield name if not prefix else f"{prefix} {name}"
            yield from iter_command_names(command, name)

    def is_documented(name):
        # One row may document several commands, as in `import answers|similarities`.
        return re.search("[` ]" + name.replace(" ", r" (\w+\\\|)*") + r"\b", page)

    page = (ROOT / "docs/commands.md").read_text("utf-8")
    assert [name for name in iter_command_names(get_command(app)) if not is_documented(name)] == []
    assert not is_documented("import nothing")


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text("utf-8")
    documented = set(re.findall(r"^\| `KINSPACE_(\w+)`", page, re.MULTILINE))
    assert documented == {name.upper() for name in Settings.model_fields}


def test_links_resolve_to_pages_and_headings():
    def is_valid_link(file, heading):
        if not (heading and file.exists()):
            return file.exists()
        headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
        return heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]

    links = [
        (page.parent / (target or page.name), heading)
        for page in PAGES
        for target, heading in re.findall(r"\]\(([\w/.-]*)#?([\w-]*)\)", page.read_text("utf-8"))
    ]
    assert links
    assert [link for link in links if not is_valid_link(*link)] == []


@pytest.mark.parametrize("page", ["recipes.md", "classic.md"])
def test_example_recipes_train(page, shared_embedded, collection, pebbles, tmp_path):
    (recipe,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)
    with shared_embedded.open_client(collection) as client:
        result = client.run(
            pebbles.files[:26], coords=pebbles.few, recipe=f"folds = 2\n{recipe}", out=tmp_path
        )
        errors = {method.name: method.mee for method in client.report().methods}
    assert result.placed == 26 and errors["stacking"] < errors["rnm"]
