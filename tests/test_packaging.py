import ast
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from os.path import commonprefix
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
LAYERS = ("ops", "dataframe", "detector", "cli")
"""Each layer may import only from the preceding ones."""


def iterate_imports(layer):
    """Yield (file, dotted name) for every import, those inside functions included."""
    for path in (ROOT / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield path.relative_to(ROOT), prefix + alias.name


def test_wheel_contains_every_module_and_data_file(tmp_path):
    # Build from a copy, since artifacts of earlier builds would hide a missing file.
    source = tmp_path / "source"
    for layer in LAYERS:
        shutil.copytree(ROOT / layer, source / layer, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    expected = {f"feedframe/{path.relative_to(source).as_posix()}" for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)

    # By default the wheel is built from the sdist, so this checks both.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, source], check=True)

    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_layer_does_not_import_higher_layers(layer):
    higher_layers = tuple(f"feedframe.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :])
    assert [(path, name) for path, name in iterate_imports(layer) if name.startswith(higher_layers)] == []


def test_no_package_has_an_import_cycle():
    """The modules and subpackages of each package must have a topological order, TYPE_CHECKING imports included."""
    graph = defaultdict(set)
    for path, name in (entry for layer in LAYERS for entry in iterate_imports(layer)):
        importer, imported = ("feedframe", *path.with_suffix("").parts), tuple(name.split("."))
        depth = len(commonprefix([importer, imported]))  # noqa: RUF071
        if 0 < depth < min(len(importer), len(imported)):
            graph[importer[: depth + 1]].add(imported[: depth + 1])
    order = list(TopologicalSorter(graph).static_order())
    packages = [("feedframe", "dataframe", name) for name in ("values", "plan", "execution", "steps", "frame")]
    assert sorted(packages, key=order.index) == packages


def test_declared_dependencies_match_imports():
    """Tests run with the development extra installed, which would hide an undeclared import."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [names for extra, names in project["optional-dependencies"].items() if extra not in ("dev", "bench")]
    required, *optional = (
        {re.split(r"[^\w-]", requirement)[0] for requirement in requirements}
        for requirements in (project["dependencies"], *extras)
    )
    modules = {name.partition(".")[0] for layer in LAYERS for _, name in iterate_imports(layer)}
    providers = packages_distributions()
    imported = {providers[module][0].lower() for module in modules - sys.stdlib_module_names - {"feedframe"}}
    imported -= {"albumentations", "torchvision"}  # `map` imports them only if it receives one of their transforms.
    assert required <= imported <= required.union(*optional)
