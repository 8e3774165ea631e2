"""Fixtures for training in the test's process."""

import signal
from unittest import mock

import pytest

from support import WORKLOADS
from support.ranks import load_workload


@pytest.fixture(scope="session")
def world():
    """This process, as a world of one."""
    from llmb_run.train.arguments import parse_arguments
    from llmb_run.train.world import join_world

    words = ["--model_size=tiny", "--gpu_type=cpu"]
    # A watchdog's loop lasts as long as its process, and would call later tests' `time.sleep`.
    with mock.patch("llmb_run.train.monitoring.watchdog.Watchdog._watch", lambda *_: None):
        yield join_world(parse_arguments(WORKLOADS / "finetune_qwen", {}, words).spec)


@pytest.fixture
def task(world, tmp_path):
    """A function that makes a workload's task, as its train.py would."""
    from llmb_run.train.arguments import parse_arguments
    from llmb_run.train.session import Session

    sessions = []

    def make(key, **flags):
        workload = load_workload(key)
        usual = {
            "model_size": "tiny",
            "gpu_type": "cpu",
            "output_dir": tmp_path / f"run{len(sessions)}",
        }
        words = [f"--{name}={value}" for name, value in (usual | flags).items()]
        arguments = parse_arguments(WORKLOADS / key, workload.flag_aliases, words)
        sessions.append(Session(arguments.spec, arguments.run_dir, world))
        return workload(sessions[-1])

    handler = signal.getsignal(signal.SIGTERM)
    yield make
    signal.signal(signal.SIGTERM, handler)
    for session in sessions:
        session.watchdog.disarm()


@pytest.fixture(scope="session")
def tokenizers():
    from transformers import AutoTokenizer

    from llmb_run.train.hub import fetch_model

    names = {
        "granite": "ibm-granite/granite-3.3-2b-instruct",
        "smol": "HuggingFaceTB/SmolLM2-135M-Instruct",
    }
    return {
        key: AutoTokenizer.from_pretrained(fetch_model(name, weights=False))
        for key, name in names.items()
    }
