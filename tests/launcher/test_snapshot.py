"""The copy of the code that a job runs."""

import ast
import os

from llmb_run.runs.snapshot import Snapshot
from support import ROOT, WORKLOADS
from support.recipes import echo_recipe

LIMIT = 10 * 1024 * 1024


def workload_files(snapshot):
    return {
        str(path.relative_to(snapshot.dir / "workload"))
        for path in (snapshot.dir / "workload").rglob("*")
        if path.is_file()
    }


def test_it_holds_every_module_that_its_code_imports(tmp_path):
    snapshot = Snapshot(WORKLOADS / "microbenchmark_nodes", tmp_path)
    assert snapshot.warnings == []
    imported = {
        node.module.replace(".", "/")
        for name, content in snapshot.files.items()
        if name.endswith(".py")
        for node in ast.walk(ast.parse(content))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("llmb_run")
    }
    assert "llmb_run/yamlfile" in imported
    for module in imported:
        assert {f"{module}.py", f"{module}/__init__.py"} & snapshot.files.keys(), module
    for path in (ROOT / "src").glob("llmb_run/checks/**/*.py"):
        assert str(path.relative_to(ROOT / "src")) in snapshot.files


def test_a_large_file_is_left_out_by_name(tmp_path):
    folder = tmp_path / "workload"
    (folder / "data").mkdir(parents=True)
    for name, size in (("train.py", 1), ("data/fits.bin", LIMIT), ("data/big.bin", LIMIT + 1)):
        (folder / name).write_bytes(bytes(size))
    snapshot = Snapshot(folder, tmp_path / "private")
    snapshot.install()
    assert workload_files(snapshot) == {"train.py", "data/fits.bin"}
    assert list(snapshot.dir.parent.iterdir()) == [snapshot.dir]
    [warning] = snapshot.warnings
    assert f"{folder} leaves out files above 10 MB: data/big.bin. " in warning
    assert "`dataset`" in warning


def test_what_is_not_a_file_is_left_out_by_name(tmp_path):
    folder = tmp_path / "workload"
    folder.mkdir()
    (tmp_path / "shared.py").write_text("")
    (folder / "linked.py").symlink_to(tmp_path / "shared.py")
    (folder / "library").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe")
    for number in range(5):
        (folder / f"unresolved{number}").symlink_to(tmp_path / "gone")
    snapshot = Snapshot(folder, tmp_path / "private")
    snapshot.install()
    assert workload_files(snapshot) == {"linked.py"}
    [warning] = snapshot.warnings
    assert ": library, pipe, unresolved0, unresolved1, unresolved2 and 2 more. " in warning


def test_submitting_warns_of_what_is_left_out(install, tmp_path):
    site = install(**echo_recipe(tmp_path / "repo"))
    site.write(tmp_path / "repo/probe_echo/big.bin", bytes(LIMIT + 1))
    assert "big.bin" in site.call("submit -w probe_echo_1b --scale 1 --show-script").err
