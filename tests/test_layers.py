"""The import rules of docs/architecture.md."""

import ast
import graphlib
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    ["core"],
    ["formats", "features", "triplets", "learning"],
    ["db", "storage", "models", "reports"],
    ["service"],
    ["worker"],
    ["scheduler"],
    ["api"],
    ["client"],
    ["cli", "public"],
]
LAYER_INDEX = {package: index for index, packages in enumerate(LAYERS) for package in packages}
PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for package in LAYER_INDEX
    for path in (ROOT / package).rglob("*.py")
}


def list_imported_modules(module):
    """Return the project's modules that `module` imports."""
    imported = set()
    for node in ast.walk(ast.parse(PATHS[module].read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom | ast.Import):
            names = [getattr(node, "module", None) or alias.name for alias in node.names]
            assert not any(name.split(".")[0] == "kinspace" for name in names), f"{module}: import relatively"
        if isinstance(node, ast.ImportFrom) and node.level:
            base = ".".join([*module.split(".")[: -node.level], *filter(None, [node.module])])
            imported |= {base, *(f"{base}.{alias.name}" for alias in node.names)}
    return imported & PATHS.keys()


def test_package_imports_only_from_lower_layers():
    edges = {
        (module.split(".")[0], imported.split(".")[0])
        for module in PATHS
        for imported in list_imported_modules(module)
    }
    assert ("service", "db") in edges
    violations = {
        (package, imported)
        for package, imported in edges
        if package != imported and LAYER_INDEX[imported] >= LAYER_INDEX[package]
    }
    assert violations <= {("learning", "triplets"), ("features", "formats")}


def test_imports_have_no_cycle():
    graph = {module: list_imported_modules(module) for module in PATHS}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(PATHS)


def test_no_function_imports_a_module_of_the_project():
    offenders = [
        f"{module}:{node.lineno}"
        for module, path in PATHS.items()
        for function in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.ImportFrom) and node.level
    ]
    assert offenders == []


def test_every_source_directory_is_packaged():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    directories = {f"kinspace.{module.rpartition('.')[0]}".removesuffix(".public") for module in PATHS}
    assert directories == set(packages)


@pytest.mark.parametrize(
    ("arguments", "libraries"),
    [
        (["--help"], {"numpy", "sqlalchemy", "fastapi", "pydantic"}),
        (["status"], {"numpy", "pandas", "PIL", "celery", "minio"}),
    ],
)
def test_command_loads_no_library_that_it_does_not_need(tmp_path, arguments, libraries):
    code = (
        "import atexit, sys; from kinspace.cli.main import main; "
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); main()"
    )
    process = subprocess.run(
        [sys.executable, "-c", code, *arguments], cwd=tmp_path, check=True, capture_output=True, text=True
    )
    loaded = set(process.stderr.split())
    assert "typer" in loaded
    assert libraries & loaded == set()
