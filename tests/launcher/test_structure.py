"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import re
from collections import Counter

import pytest

from llmb_run.config.cluster.schedulers import SCHEDULERS
from support import ROOT

PACKAGE = ROOT / "src/llmb_run"
FEATURES = ("accept", "estimate", "gate", "jobs", "render", "report", "storage", "tune", "watch")
# An annotation that says nothing of what a dict holds.
UNTYPED = re.compile(r"\b(Json|Any|Section)\b|\b(dict|Mapping)\b(?!\[)")


def nodes_in(*names):
    for name in names:
        path = PACKAGE / name
        for file in path.rglob("*.py") if path.is_dir() else [path]:
            for node in ast.walk(ast.parse(file.read_text())):
                yield file.relative_to(PACKAGE), node


@pytest.mark.slow
def test_features_pass_no_untyped_dict():
    signatures = {
        f"{path}:{node.lineno}": f"{ast.unparse(node.args)} -> {ast.unparse(node.returns)}"
        for path, node in nodes_in(*FEATURES, "api")
        # `fields_of` only feeds one typed dataclass's fields to another's constructor.
        if isinstance(node, ast.FunctionDef) and node.name != "fields_of"
    }
    assert len(signatures) > 100
    assert [place for place, text in signatures.items() if UNTYPED.search(text)] == []


@pytest.mark.slow
def test_features_neither_print_nor_exit():
    found = [
        f"{path}:{node.lineno}"
        for path, node in nodes_in(*FEATURES, "api", "planning", "runs")
        if isinstance(node, ast.Name | ast.Attribute)
        and ast.unparse(node) in ("print", "sys.exit", "SystemExit", "sys.stdout", "sys.stderr")
    ]
    assert found == []


@pytest.mark.slow
def test_only_the_schedulers_branch_on_a_schedulers_name():
    others = [path.name for path in PACKAGE.iterdir() if path.suffix == ".py" or path.is_dir()]
    found = []
    for path, node in nodes_in(*(name for name in others if name != "schedulers")):
        if isinstance(node, ast.Compare | ast.Match) and str(path) != "config/cluster/model.py":
            text = ast.unparse(node)
            if any(repr(name) in text for name in SCHEDULERS):
                found.append(f"{path}:{node.lineno}")
    assert found == []


def test_no_folder_has_more_than_18_modules():
    counts = Counter(path.parent for path in PACKAGE.rglob("*.py"))
    assert {str(folder): count for folder, count in counts.items() if count > 18} == {}


@pytest.mark.slow
def test_a_class_name_has_one_meaning():
    names = Counter(
        node.name.lstrip("_")
        for _, module in nodes_in(".")
        if isinstance(module, ast.Module)
        for node in module.body
        if isinstance(node, ast.ClassDef)
    )
    assert len(names) > 300 and [name for name, count in names.items() if count > 1] == []


def test_the_architecture_page_names_only_paths_that_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`([a-z_]+/[\w/]*(?:\.py)?)`", page)
    assert len(paths) > 30
    assert [
        path for path in paths if not (PACKAGE / path).exists() and not (ROOT / path).exists()
    ] == []


@pytest.mark.parametrize("folder", ["", "schedulers", "train", "cli", "contract"])
def test_the_architecture_page_names_every_package(folder):
    page = (ROOT / "docs/architecture.md").read_text()
    packages = [path.parent.name for path in (PACKAGE / folder).glob("*/__init__.py")]
    assert (
        packages and [name for name in packages if not re.search(rf"`(\w+/)?{name}/?`", page)] == []
    )
