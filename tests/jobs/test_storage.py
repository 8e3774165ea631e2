"""The storage test on real file systems. Each node is a process with its own table of mounts."""

import json
import os
import signal
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmb_run.checks.storage import meeting
from llmb_run.checks.storage.stream import IoStream
from llmb_run.contract.records.summary import write_result
from support import WORKLOADS, eventually
from support.install import SHORT_STORAGE, Install

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="mounts need root")]

# The mount command would itself wait for the daemon.
FUSE = """exec 7<>/dev/fuse; "$1" -c 'import ctypes, os; assert not ctypes.CDLL(None).mount(
    b"x", os.environb[b"P"], b"fuse", 0, b"fd=7,rootmode=40000,user_id=0,group_id=0")'"""
MOUNTS = {
    "healthy": ":",
    "unmounted": "mount -t tmpfs none $P",
    "missing": "mount -t tmpfs none $P/..",
    "read-only": "mount --bind -o ro $P $P",
    # A FUSE daemon that never answers, and one that has died.
    "hung": FUSE,
    "stale": f"{FUSE}; exec 7<&-",
    "small": "mount -t tmpfs -o size=4m none $P",
}


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    """The spec of a real job, which has run on this machine."""
    site = Install(tmp_path_factory.mktemp("storage"))
    site.run(f"submit -w microbenchmark_storage --scale 2 --wait {SHORT_STORAGE}")
    [folder] = site.dir.glob("workloads/*/experiments/*/*")
    result = json.loads((folder / "result.json").read_text())
    figures = {item["name"]: item for item in result["measurements"]}
    labels = figures["storage_write_alone"]["labels"]
    assert (labels["path"], labels["scope"], labels["streams"]) == (str(site.dir), "local", 2)
    assert figures["cold_import"]["value"] > 0.1 and not list(site.dir.glob(".llmb-storage*"))
    stored = json.loads((folder / "spec.json").read_text())
    stored["params"]["cold_import"] = False
    return stored


class Nodes:
    def __init__(self, spec, folder, mounts, **params):
        self.path, self.run_dir = folder / "top/fs", folder / "run"
        self.path.mkdir(parents=True)
        self.run_dir.mkdir()
        params = spec["params"] | {"path": str(self.path), "storage_max_gb": 0.02} | params
        own = spec | {"scale": 2 * len(mounts), "params": params}
        (self.run_dir / "spec.json").write_text(json.dumps(own))
        self._mounts = mounts
        self.processes = [self.start(number) for number in range(len(mounts))]

    def start(self, number):
        script = f'set -e; {MOUNTS[self._mounts[number]]}; exec "$@"'
        command = [sys.executable, WORKLOADS / "microbenchmark_storage/check.py"]
        command += [f"--spec={self.run_dir}/spec.json", f"--node-rank={number}"]
        return subprocess.Popen(
            ["unshare", "-m", "bash", "-c", script, "-", *command, f"--nodes={len(self._mounts)}"],
            env=os.environ | {"P": str(self.path), "LLMB_NODE_NAME": f"n{number + 1}"},
            start_new_session=True,
        )

    def result(self):
        for process in self.processes:
            process.wait(120)
        assert list(self.path.iterdir()) == []
        return write_result(self.run_dir)

    def await_task(self, task):
        orders = self.run_dir / "meeting/0/orders"
        eventually(lambda: any(f'"{task}"' in path.read_text() for path in orders.glob("[0-9]*")))


def test_each_broken_mount_is_named_and_the_others_are_measured(spec, tmp_path):
    mounts = ["unmounted", "healthy", "missing", "hung", "healthy", "stale", "read-only"]
    result = Nodes(spec, tmp_path, mounts, storage_timeout_s=5).result()
    said = {item.nodes[0]: item.message for item in result.findings if item.kind == "error"}
    words = {"n1": "tmpfs at", "n3": "missing", "n4": "hung", "n6": "not connected"}
    assert result.valid and said.keys() == {*words, "n7"} and "Read-only" in said["n7"]
    assert all(text in said[node] for node, text in words.items())
    measured = {(item.name, item.labels.get("node")) for item in result.measurements}
    assert {node for _, node in measured} == {"n2", "n5", None}
    assert {("storage_read_total", None), ("storage_read_files", "n5")} <= measured
    assert {item.labels["scope"] for item in result.measurements} == {"shared"}


def test_a_local_disk_with_too_little_space_is_left_alone(spec, tmp_path):
    result = Nodes(spec, tmp_path, ["unmounted", "small"]).result()
    assert not result.valid and "n2" in result.invalid_reason and "free" in result.invalid_reason
    assert {(m.labels["node"], m.labels["scope"]) for m in result.measurements} == {("n1", "local")}


def test_the_large_files_go_even_if_every_process_is_killed(spec, tmp_path):
    nodes = Nodes(spec, tmp_path, ["healthy"] * 2, storage_seconds=60)
    nodes.await_task("empty")
    assert list(nodes.path.iterdir()) == []  # so nothing has to be done about them
    for process in nodes.processes:
        os.killpg(process.pid, signal.SIGKILL)
    assert not nodes.result().valid


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, None])
def test_the_small_files_go_however_it_ends(spec, tmp_path, ending):
    nodes = Nodes(spec, tmp_path, ["healthy"] * 2)
    eventually(lambda: list(nodes.path.glob("*small@*")), pause=0.01)
    if ending is None:
        (nodes.run_dir / "stop").touch()
    for process in nodes.processes if ending else ():
        os.killpg(process.pid, ending)
    if ending == signal.SIGKILL:
        eventually(lambda: not list(nodes.path.iterdir()))
    assert not nodes.result().valid


def test_only_old_leftovers_are_removed(tmp_path):
    names = [".llmb-storage-a-0small@n9", ".llmb-storage-b-0small@n9", "data@n9"]
    for name in names:
        (tmp_path / name / "1").mkdir(parents=True)
        os.utime(tmp_path / name, None if "-b-" in name else (0, 0))
    IoStream(str(tmp_path), "c", "n1", 0, 2**20).create()
    assert {path.name for path in tmp_path.iterdir()} == {*names[1:], ".llmb-storage-c-0@n1"}


@pytest.mark.parametrize("damage", ["none", "a bit", "swapped blocks", "old data", "cut short"])
def test_wrong_data_is_found(tmp_path, damage):
    writer, reader = (IoStream(str(tmp_path), "t", node, 0, 2**16) for node in ("n1", "n2"))
    writer.create(), reader.create()
    path = tmp_path / ".llmb-storage-t-0@n1"
    writer.write(1, 60, 2)
    old = path.read_bytes()
    size = writer.write(2, 60, 2).amount
    data = path.read_bytes()
    damaged = {
        "a bit": data[:-1] + bytes([data[-1] ^ 1]),
        "swapped blocks": data[2**16 :] + data[: 2**16],
        "old data": old,
        "cut short": data[: 2**16],
    }
    path.write_bytes(damaged.get(damage, data))
    assert bool(reader.read("n1", 2, size, 0).wrong) == (damage != "none")
    assert len(zlib.compress(data[: 2**16])) > 2**16 * 0.99


def test_nodes_meet_again_if_their_leader_dies_or_they_are_late(tmp_path, monkeypatch):
    monkeypatch.setattr(meeting, "_SILENCE_S", 2)
    monkeypatch.setattr(meeting, "_BEAT_S", 0.1)
    (tmp_path / "0/leader").mkdir(parents=True)
    answers = []

    def attend(node):
        def lead(roster):
            answers.append(roster.ask(roster.nodes, "name", within_s=60))

        meeting.Meeting(tmp_path, node, 2, 1 if node == "n3" else 60).attend(lambda *_: node, lead)

    with ThreadPoolExecutor() as pool:
        list(pool.map(attend, ["n1", "n2"]))
    attend("n3")
    assert answers == [{"n1": "n1", "n2": "n2"}, {"n3": "n3"}]
    assert not list(tmp_path.glob("*/answers"))
