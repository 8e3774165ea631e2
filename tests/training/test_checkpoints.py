"""Saves in the background on two ranks, with a disk that is slow, full or hung, and a kill."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from llmb_run.train.checkpoint_files import CheckpointFolder, ParallelReader, syncing_writer
from support.install import events, losses
from support.ranks import case, launcher, result

pytestmark = pytest.mark.train

# In fp16 the loss scaler has a state too. The learning rate makes each step's weights distinct.
BLOCKING = case(
    "pretrain_llama3.1",
    dtype="fp16",
    strategy="ddp",
    seq_len=16,
    max_steps=9,
    timing_warmup_steps=2,
    learning_rate=0.01,
    checkpoint_interval=3,
)
BACKGROUND = BLOCKING | {"checkpoint_background": True}


def run_until_a_fault(folder, cases):
    """The last case ends the ranks."""
    (folder / "cases.json").write_text(json.dumps(cases))
    command = [
        *launcher(2),
        Path(__file__).with_name("saving_rank.py"),
        folder,
        "pretrain_llama3.1",
    ]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode and events(folder / [*cases][-1], "step"), done.stderr[-6000:]
    (folder / "log").write_text(done.stderr)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    faulty = dict.fromkeys(("slow", "full", "killed"), BACKGROUND)
    run_until_a_fault(folder, {"whole": BLOCKING, **faulty})
    shutil.copytree(folder / "killed", folder / "resumed", ignore=lambda *_: ["error.txt"])
    hung = BACKGROUND | {"max_steps": 10**6}
    run_until_a_fault(folder, {"resumed": BACKGROUND, "hung": hung})
    return folder


def stored(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def test_a_blocking_save_is_measured_and_shared_by_the_replicas(runs):
    run = runs / "whole"
    sizes = {path.name: path.stat().st_size for path in (run / "checkpoints/step-9").iterdir()}
    saves = events(run, "checkpoint")
    assert [save["step"] for save in saves] == [3, 6, 9] and stored(run) == ["step-9"]
    assert all(0 < save["stall_s"] == save["save_s"] and not save["background"] for save in saves)
    assert saves[-1]["bytes"] == sum(sizes.values())
    # A weight and two moments in fp32 for each parameter, stored once.
    tensors = 12 * result(run)["parameter_count"]["total"]
    assert tensors < saves[-1]["bytes"] < 1.2 * tensors
    assert sizes["__0_0.distcp"] == pytest.approx(sizes["__1_0.distcp"], rel=0.3)
    assert not result(run)["measurements"]


def test_steps_go_on_beside_a_save_and_the_result_says_so(runs):
    run = runs / "slow"
    assert losses(run) == losses(runs / "whole") and stored(run) == ["step-9"]
    first, _, last = events(run, "checkpoint")
    beside = events(run, "step")[3:5]
    assert first["background"] and first["time"] >= beside[-1]["time"]
    assert first["save_s"] > sum(step["step_time_s"] for step in beside) and first["stall_s"] > 0
    # No step follows the last one, so its save is waited for.
    assert not last["background"] and last["stall_s"] == last["save_s"]
    names = {item["name"] for item in result(run)["measurements"]}
    assert names == {"step_time_beside_save", "step_time_without_save"}


def test_a_kill_during_a_save_loses_only_that_save(runs):
    assert stored(runs / "killed") == ["incomplete-6", "step-3"]
    assert [save["step"] for save in events(runs / "killed", "checkpoint")] == [3]
    run = runs / "resumed"
    [load] = events(run, "restore")
    assert (load["step"], load["bytes"]) == (3, events(run, "checkpoint")[0]["bytes"])
    assert load["load_s"] > 0 and result(run)["valid"] and stored(run) == ["step-9"]
    assert losses(run) == losses(runs / "whole") and len(set(losses(run))) == 9
    progress = [(runs / name / "checkpoints/step-9/progress.json") for name in ("whole", "resumed")]
    whole, resumed = (json.loads(path.read_text())["scaler"] for path in progress)
    assert whole == resumed and whole["_growth_tracker"] > 3


def test_a_full_disk_in_the_background_fails_the_job_and_keeps_the_earlier_checkpoint(runs):
    error = (runs / "full/error.txt").read_text().splitlines()[-1]
    assert "UserError: Cannot write" in error and "No space left on device (rank 1 on" in error
    assert stored(runs / "full") == ["step-3"]


def test_a_save_that_hangs_in_the_background_names_its_rank(runs):
    assert "ERROR: saving step 6 timed out after 3 s: rank 1 on" in (runs / "log").read_text()
    assert stored(runs / "hung") == ["incomplete-6"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_all_is_synced_before_a_checkpoint_gets_its_name(tmp_path, monkeypatch):
    folder = CheckpointFolder(tmp_path)
    fsync, synced = os.fsync, {}

    def note_fsync(descriptor):
        status = os.fstat(descriptor)
        synced[status.st_ino] = (status.st_size, folder.latest())
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note_fsync)
    monkeypatch.setattr("llmb_run.train.checkpoint_files._PIECE_BYTES", 1000)
    state = {f"w{number}": torch.randn(number, 300) for number in range(9)}
    dcp.save(state, storage_writer=syncing_writer(folder.draft(2)), no_dist=True)
    folder.commit(2, {})
    named = folder.latest()
    for path in (named, *named.iterdir()):
        assert synced[path.stat().st_ino] == (path.stat().st_size, None), path
    assert synced[named.parent.stat().st_ino][1] == named
    for reader in (dcp.FileSystemReader(named), ParallelReader(named, torch.device("cpu"))):
        loaded = {name: torch.zeros_like(value) for name, value in state.items()}
        dcp.load(loaded, storage_reader=reader, no_dist=True)
        torch.testing.assert_close(loaded, state, rtol=0, atol=0)
