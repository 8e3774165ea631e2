"""The times of saves and loads in outside recipes' logs."""

import pytest

from llmb_run.contract.records.result import CheckpointFigures
from support.outside_output import megatron_line, megatron_log, titan_log
from support.outside_runs import ended

LOADED = "  successfully loaded checkpoint from /c [ t 1/1, p 1/1 ] at iteration 50\n"
NEMO = "[NeMo I 2026-01-05 10:00:05 nemo_logging:393] "
NEMO_SAVE = f"{NEMO}Global Checkpoint Save : Rank: 0 : Iteration: 50 : Start time: 1767607205.151s"
NEMO_SAVE += " : Save duration: 4.500s\n"
NEMO_LOAD = f"{NEMO}Global Checkpoint Load : Rank : 0 : Start time : 1767607105.270s : Time spent"
NEMO_LOAD += " in load_checkpoint: 9.750s\n"
EITHER = "Finished saving the checkpoint (or staging if async is enabled)"


def timer(name, times):
    return f"(min, max) time across ranks (ms):\n7:    {name + ' ':.<48}: {times}\n"


def titan(*lines):
    return "".join(f"[titan] 2026-01-05 10:00:05,123 - root - INFO - {line}\n" for line in lines)


def blocking(save_s, saves=1, load_s=None):
    return CheckpointFigures(save_s=save_s, stall_s=save_s, saves=saves, load_s=load_s)


def background(stall_s):
    return CheckpointFigures(stall_s=stall_s, saves=1, background=True)


SAVE = timer("save-checkpoint", "(20000.00, 24500.00)")
NO_LOAD = timer("load-checkpoint", "(0.41, 0.52)")
LOAD = LOADED + timer("load-checkpoint", "(4000.00, 4250.00)")
MEGATRON = {
    "none": ("", None),
    "the slowest rank": (SAVE, blocking(24.5)),
    "the mean": (SAVE + timer("save-checkpoint", "25500.00"), blocking(25, saves=2)),
    "a local copy": (timer("save-checkpoint-non-persistent", "(1.00, 2.00)"), None),
    "a cut line": (timer("save-checkpoint", "(20000.00, 245"), None),
    "nothing to load": (NO_LOAD, None),
    "a restart": (NO_LOAD + SAVE + LOAD, blocking(24.5, load_s=4.25)),
    "async": ("  scheduled an async checkpoint save at iteration 50\n" + SAVE, background(24.5)),
    "async by its arguments": ("  async_save ......... True\n" + SAVE, background(24.5)),
    "not async": ("  async_save: false\n" + SAVE, blocking(24.5)),
    "NeMo": (NEMO_LOAD + NEMO_SAVE, blocking(4.5, load_s=9.75)),
    "NeMo's async": (f"{NEMO_SAVE}{NEMO}Scheduled async checkpoint save for /c\n", background(4.5)),
}
LAST = [f"Last step checkpoint completed in {seconds}s" for seconds in ("7.00", "8.00")]
TITAN = {
    "two saves on two ranks": (
        [f"{EITHER}in {seconds}.00 seconds." for seconds in (394, 390, 100, 106)],
        blocking(250, saves=2),
    ),
    "a load": (
        [f"Finished loading the checkpoint in {seconds}.50 seconds." for seconds in (3, 2)],
        CheckpointFigures(load_s=3.5),
    ),
    "staging": (["Finished staging the checkpoint in 1.50 seconds."] * 2, background(1.5)),
    "staging by its config": (
        ["'async_mode': 'async'", *[f"{EITHER} in 1.50 seconds."] * 2],
        background(1.5),
    ),
    "only the last weights": (LAST, None),
    "a whole last save": (["Saving a full checkpoint at last step, step 60.", *LAST], blocking(8)),
}


@pytest.mark.parametrize(("lines", "expected"), MEGATRON.values(), ids=MEGATRON)
def test_megatrons_and_nemos_times(install, lines, expected):
    result = ended(install(), megatron_log() + lines).result
    assert result.valid and result.checkpoint == expected


@pytest.mark.parametrize(("lines", "expected"), TITAN.values(), ids=TITAN)
def test_torchtitans_times(install, lines, expected):
    result = ended(install(), titan_log() + titan(*lines), framework="torchtitan").result
    assert result.valid and result.checkpoint == expected


def test_a_load_is_read_from_a_run_too_short_to_have_a_step_time(install):
    result = ended(install(), LOAD + megatron_line(1, total=1)).result
    assert not result.valid and result.checkpoint == CheckpointFigures(load_s=4.25)
