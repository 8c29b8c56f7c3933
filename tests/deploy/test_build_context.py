import tomllib
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]


def test_build_context_allows_only_package_sources():
    patterns = [
        line
        for line in (REPOSITORY_ROOT / ".dockerignore").read_text().splitlines()
        if not line.startswith("#")
    ]
    pyproject = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
    expected = {*pyproject["tool"]["setuptools"]["package-dir"].values(), pyproject["project"]["readme"]}
    assert patterns[0] == "*"
    assert {pattern[1:] for pattern in patterns if pattern.startswith("!")} == expected | {
        "pyproject.toml",
        "constraints.txt",
    }
